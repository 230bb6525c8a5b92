/* What the helper's checks share. They run inside the emulated host. */
#ifndef CHECK_H
#define CHECK_H

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <kvm_helper.h>

#define PAGE 4096ul
#define SLOTS 64

#define CHECK(condition) \
	((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, 0, 1))
#define CHECK_EQ(got, want) check_eq(__FILE__, __LINE__, #got, (long)(got), (long)(want))
/* The call must return -1 with this errno. */
#define REFUSED(call, error) \
	check_eq(__FILE__, __LINE__, "errno of " #call, (long)(call) == -1 ? errno : 0, error)

_Noreturn void fail(const char *file, int line, const char *what, long got, long want);
void check_eq(const char *file, int line, const char *what, long got, long want);

/* Runs the function that the command line names. */
struct check {
	const char *name;
	void (*run)(void);
};
#define DEFINE_CHECK(function) \
	static void function(void); \
	static const struct check check_##function \
		__attribute__((used, section("checks"), aligned(8))) = { #function, function }; \
	static void function(void)

struct area {
	int fd;
	char *memory;		/* as a VMM maps it */
	uint32_t identities[SLOTS];
};

/* Two areas in one view. Each page begins with a tag that no other has. */
struct rig {
	int view_fd;
	char *view;
	struct area areas[2];
};

int open_area(void);
void *map_shared(int fd, size_t pages);
struct kvm_helper_info area_info(int fd);
int create_view(int area_fd);
int attach(int view_fd, int area_fd, uint32_t slots, uint32_t *identities);
int detach(int view_fd, int area_fd);
int swap_raw(int view_fd, int first_fd, int second_fd, struct kvm_helper_pair *pairs, uint32_t count);
int pin_page(void *page);
bool raises_sigbus(volatile void *address);

void rig_open(struct rig *rig);
void rig_open_view(struct rig *rig);
void rig_close_view(struct rig *rig);
void rig_close(struct rig *rig);
struct kvm_helper_pair rig_pair(const struct rig *rig, uint32_t first, uint32_t second);
void rig_swap(struct rig *rig, struct kvm_helper_pair *pairs, uint32_t count);
int rig_swap_one(struct rig *rig, uint32_t first, uint32_t second);
void rig_check_pages(const struct rig *rig);
void rig_check_unmoved(const struct rig *rig);

static inline uint32_t first_tag(int side, uint32_t slot)
{
	return 1 + side * SLOTS + slot;
}

static inline volatile uint32_t *in_area(const struct rig *rig, int side, uint32_t slot)
{
	return (uint32_t *)(rig->areas[side].memory + slot * PAGE);
}

static inline volatile uint32_t *in_view(const struct rig *rig, int side, uint32_t slot)
{
	return (uint32_t *)(rig->view + rig->areas[side].identities[slot] * PAGE);
}

#endif
