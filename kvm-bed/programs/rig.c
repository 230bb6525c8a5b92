/* The helper's interface, used as a switch and two VMMs would use it. */
#include <setjmp.h>
#include <sys/uio.h>

#include "check.h"

int open_area(void)
{
	int fd = open("/dev/kvm-helper", O_RDWR);

	CHECK(fd >= 0);
	return fd;
}

void *map_shared(int fd, size_t pages)
{
	return mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
}

struct kvm_helper_info area_info(int fd)
{
	struct kvm_helper_info info;

	CHECK_EQ(ioctl(fd, KVM_HELPER_GET_INFO, &info), 0);
	return info;
}

int create_view(int area_fd)
{
	int fd = ioctl(area_fd, KVM_HELPER_CREATE_VIEW, 0);

	CHECK(fd >= 0);
	return fd;
}

int attach(int view_fd, int area_fd, uint32_t slots, uint32_t *identities)
{
	return ioctl(view_fd, KVM_HELPER_ATTACH, &(struct kvm_helper_attach){ area_fd, slots, (uintptr_t)identities });
}

int detach(int view_fd, int area_fd)
{
	return ioctl(view_fd, KVM_HELPER_DETACH, &(struct kvm_helper_detach){ .area_fd = area_fd });
}

int swap_raw(int view_fd, int first_fd, int second_fd, struct kvm_helper_pair *pairs, uint32_t count)
{
	struct kvm_helper_swap swap = { .area_fd = { first_fd, second_fd }, .count = count, .pairs = (uintptr_t)pairs };

	return ioctl(view_fd, KVM_HELPER_SWAP, &swap);
}

/* Like O_DIRECT, a pipe keeps a spliced page. Closing the result lets go of it. */
int pin_page(void *page)
{
	int ends[2];

	CHECK_EQ(pipe(ends), 0);
	CHECK_EQ(vmsplice(ends[1], &(struct iovec){ page, PAGE }, 1, 0), PAGE);
	close(ends[1]);
	return ends[0];
}

static sigjmp_buf after_sigbus;

static void on_sigbus(int number)
{
	siglongjmp(after_sigbus, number);
}

bool raises_sigbus(volatile void *address)
{
	volatile bool raised = true;

	signal(SIGBUS, on_sigbus);
	if (!sigsetjmp(after_sigbus, 1)) {
		(void)*(volatile char *)address;
		raised = false;
	}
	signal(SIGBUS, SIG_DFL);
	return raised;
}

void rig_open_view(struct rig *rig)
{
	rig->view_fd = create_view(rig->areas[0].fd);
	rig->view = map_shared(rig->view_fd, KVM_HELPER_VIEW_PAGES);
	CHECK(rig->view != MAP_FAILED);
	for (int side = 0; side < 2; side++)
		CHECK_EQ(attach(rig->view_fd, rig->areas[side].fd, SLOTS, rig->areas[side].identities), 0);
}

void rig_open(struct rig *rig)
{
	for (int side = 0; side < 2; side++) {
		rig->areas[side].fd = open_area();
		rig->areas[side].memory = map_shared(rig->areas[side].fd, SLOTS);
		CHECK(rig->areas[side].memory != MAP_FAILED);
	}
	rig_open_view(rig);
	for (int side = 0; side < 2; side++)
		for (uint32_t slot = 0; slot < SLOTS; slot++)
			*in_view(rig, side, slot) = first_tag(side, slot);
}

void rig_close_view(struct rig *rig)
{
	munmap(rig->view, KVM_HELPER_VIEW_PAGES * PAGE);
	close(rig->view_fd);
}

void rig_close(struct rig *rig)
{
	rig_close_view(rig);
	for (int side = 0; side < 2; side++) {
		munmap(rig->areas[side].memory, SLOTS * PAGE);
		close(rig->areas[side].fd);
	}
}

struct kvm_helper_pair rig_pair(const struct rig *rig, uint32_t first, uint32_t second)
{
	return (struct kvm_helper_pair){
		.slot = { first, second },
		.identity = { rig->areas[0].identities[first], rig->areas[1].identities[second] },
	};
}

/* Swaps, and keeps the tables of identities up to date. */
void rig_swap(struct rig *rig, struct kvm_helper_pair *pairs, uint32_t count)
{
	CHECK_EQ(swap_raw(rig->view_fd, rig->areas[0].fd, rig->areas[1].fd, pairs, count), 0);
	for (uint32_t i = 0; i < count; i++)
		for (int side = 0; side < 2 && pairs[i].result > 0; side++)
			rig->areas[side].identities[pairs[i].slot[side]] = pairs[i].identity[!side];
}

int rig_swap_one(struct rig *rig, uint32_t first, uint32_t second)
{
	struct kvm_helper_pair pair = rig_pair(rig, first, second);

	rig_swap(rig, &pair, 1);
	return pair.result;
}

/* Every page is in exactly one slot, and the view agrees on which. */
void rig_check_pages(const struct rig *rig)
{
	bool seen[2 * SLOTS + 1] = { false };

	for (int side = 0; side < 2; side++) {
		for (uint32_t slot = 0; slot < SLOTS; slot++) {
			uint32_t tag = *in_area(rig, side, slot);

			CHECK(tag >= 1 && tag <= 2 * SLOTS && !seen[tag]);
			seen[tag] = true;
			CHECK_EQ(*in_view(rig, side, slot), tag);
		}
	}
}

void rig_check_unmoved(const struct rig *rig)
{
	for (int side = 0; side < 2; side++)
		for (uint32_t slot = 0; slot < SLOTS; slot++)
			CHECK_EQ(*in_area(rig, side, slot), first_tag(side, slot));
	rig_check_pages(rig);
}
