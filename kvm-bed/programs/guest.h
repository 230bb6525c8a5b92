/* A KVM guest that keeps checking the tags of some of its area's pages. */
#ifndef GUEST_H
#define GUEST_H

#include <linux/kvm.h>

#include "check.h"

#define AREA_ADDRESS 0x40000000u

/* Shared with the guest's code, which knows these offsets. */
struct mailbox {
	uint32_t epoch;		/* odd while the host changes pages and tags */
	uint32_t count;
	uint32_t halt;		/* stop after each pass */
	uint32_t stale;		/* pages seen with a wrong tag within an even epoch */
	uint32_t checked;	/* the epoch of the last whole pass */
	uint32_t addresses[SLOTS];
	uint32_t tags[SLOTS];
};

struct guest {
	int vm, vcpu, vm_stats, vcpu_stats;
	struct kvm_run *run;
	volatile struct mailbox *mailbox;
	struct rig *rig;
	int side;
};

void guest_open(struct guest *guest, struct rig *rig, int side);
void guest_set_memslot(struct guest *guest, uint32_t id, uint64_t address, void *memory, size_t pages, uint32_t flags);
void guest_watch(struct guest *guest, uint32_t count, const uint32_t *slots);
void guest_expect_present_tags(struct guest *guest);
void guest_run(struct guest *guest);
uint64_t kvm_statistic(int stats_fd, const char *name);

enum { RAM_MEMSLOT, AREA_MEMSLOT, SPARE_MEMSLOT };

#endif
