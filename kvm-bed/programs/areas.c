/* Checks of areas and views. */
#include <sys/stat.h>

#include "check.h"

DEFINE_CHECK(the_first_mapping_fixes_an_areas_size)
{
	int fd = open_area(), other = open_area();
	char *memory;

	CHECK_EQ(area_info(fd).version, KVM_HELPER_VERSION);
	CHECK(area_info(fd).area_id != area_info(other).area_id);
	REFUSED(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, fd, 0), EINVAL);
	REFUSED(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, PAGE), EINVAL);
	CHECK_EQ(area_info(fd).slots, 0);

	memory = map_shared(fd, 8);
	CHECK_EQ(area_info(fd).slots, 8);
	REFUSED(map_shared(fd, 9), EINVAL);
	REFUSED(mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, fd, 7 * PAGE), EINVAL);
	REFUSED(mremap(memory, 8 * PAGE, 9 * PAGE, MREMAP_MAYMOVE), EFAULT);
	REFUSED(ftruncate(fd, 0), EINVAL);
	REFUSED(madvise(memory, PAGE, MADV_REMOVE), ENODEV);
	REFUSED(open("/dev/kvm-helper", O_RDONLY), EINVAL);
	REFUSED(ioctl(fd, KVM_HELPER_SWAP, NULL), ENOTTY);
}

DEFINE_CHECK(new_pages_are_zeroed)
{
	static const char zeroes[PAGE];

	/* Later rounds get the pages that earlier ones soiled. */
	for (int round = 0; round < 4; round++) {
		int fd = open_area();
		char *memory = map_shared(fd, 256);

		for (int page = 0; page < 256; page++)
			CHECK_EQ(memcmp(memory + page * PAGE, zeroes, PAGE), 0);
		memset(memory, 0xa5, 256 * PAGE);
		munmap(memory, 256 * PAGE);
		close(fd);
	}
}

DEFINE_CHECK(a_user_cannot_exceed_the_quota)
{
	int first = open_area(), second = open_area();
	size_t quota = area_info(first).quota_pages;
	void *memory;

	REFUSED(map_shared(first, quota + 1), EDQUOT);
	memory = map_shared(first, quota - 1);
	CHECK_EQ(area_info(second).quota_used, quota - 1);
	REFUSED(map_shared(second, 2), EDQUOT);

	CHECK_EQ(chmod("/dev/kvm-helper", 0666), 0);
	CHECK_EQ(seteuid(1000), 0);
	CHECK(map_shared(open_area(), 2) != MAP_FAILED);
	REFUSED(map_shared(second, 2), EDQUOT);

	munmap(memory, (quota - 1) * PAGE);
	close(first);
	CHECK_EQ(area_info(second).quota_used, 0);
	CHECK(map_shared(second, 2) != MAP_FAILED);
}

static void write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);

	CHECK_EQ(write(fd, text, strlen(text)), strlen(text));
	close(fd);
}

static long charged_pages(void)
{
	FILE *file = fopen("/sys/fs/cgroup/opener/memory.current", "r");
	long bytes;

	CHECK(file && fscanf(file, "%ld", &bytes) == 1);
	fclose(file);
	return bytes / PAGE;
}

static int open_area_in_cgroup(const char *limit)
{
	int fd;

	write_file("/sys/fs/cgroup/cgroup.subtree_control", "+memory");
	mkdir("/sys/fs/cgroup/opener", 0755);
	write_file("/sys/fs/cgroup/opener/memory.max", limit);
	write_file("/sys/fs/cgroup/opener/cgroup.procs", "0");
	fd = open_area();
	write_file("/sys/fs/cgroup/cgroup.procs", "0");
	return fd;
}

/* A cgroup keeps a few charges in hand for each processor. */
#define CHARGE_SLACK 256

DEFINE_CHECK(pages_are_charged_to_the_openers_cgroup_until_they_are_freed)
{
	int fd = open_area_in_cgroup("max");
	char *memory = map_shared(fd, 2048);

	CHECK(charged_pages() >= 2048);
	memset(memory, 1, 2048 * PAGE);
	munmap(memory, 2048 * PAGE);
	close(fd);
	CHECK(charged_pages() < CHARGE_SLACK);
}

DEFINE_CHECK(an_area_above_the_cgroups_limit_is_refused_and_leaves_nothing)
{
	int fd = open_area_in_cgroup("4M");

	REFUSED(map_shared(fd, 2048), ENOMEM);
	CHECK_EQ(area_info(fd).quota_used, 0);
	CHECK(charged_pages() < CHARGE_SLACK);
}

DEFINE_CHECK(a_bad_attach_is_refused)
{
	int fd = open_area(), view = create_view(fd);
	uint32_t identities[4];

	REFUSED(attach(view, fd, 0, identities), ENODATA);
	CHECK(map_shared(fd, 4) != MAP_FAILED);
	REFUSED(attach(view, fd, 3, identities), EINVAL);
	REFUSED(attach(view, fd, 4, NULL), EFAULT);
	REFUSED(attach(view, view, 4, identities), EBADF);
	REFUSED(detach(view, fd), EPERM);
	CHECK(raises_sigbus(map_shared(view, 1)));
	CHECK_EQ(attach(view, fd, 4, identities), 0);
	CHECK(area_info(fd).flags & KVM_HELPER_INFO_ATTACHED);
	REFUSED(attach(view, dup(fd), 4, identities), EEXIST);
}

DEFINE_CHECK(a_vmm_cannot_move_or_remove_the_pages_of_an_attached_area)
{
	struct rig rig;
	struct area spare = { .fd = open_area() };
	struct kvm_helper_pair pair;
	int own_view = create_view(spare.fd);

	rig_open(&rig);
	pair = rig_pair(&rig, 0, 0);
	CHECK(map_shared(spare.fd, SLOTS) != MAP_FAILED);
	CHECK(raises_sigbus(map_shared(own_view, 1)));
	CHECK_EQ(attach(own_view, spare.fd, SLOTS, spare.identities), 0);

	REFUSED(attach(own_view, rig.areas[0].fd, SLOTS, spare.identities), EBUSY);
	REFUSED(detach(own_view, rig.areas[0].fd), EPERM);
	REFUSED(swap_raw(own_view, rig.areas[0].fd, spare.fd, &pair, 1), EPERM);
	rig_check_unmoved(&rig);

	munmap(rig.areas[0].memory, SLOTS * PAGE);
	close(rig.areas[0].fd);
	CHECK_EQ(*in_view(&rig, 0, 5), first_tag(0, 5));
}

DEFINE_CHECK(a_detached_area_takes_its_present_pages_out_of_the_view)
{
	struct rig rig;

	rig_open(&rig);
	CHECK(rig_swap_one(&rig, 3, 9) > 0);
	CHECK_EQ(detach(rig.view_fd, rig.areas[0].fd), 0);
	for (uint32_t slot = 0; slot < SLOTS; slot++) {
		CHECK(raises_sigbus(in_view(&rig, 0, slot)));
		CHECK_EQ(*in_view(&rig, 1, slot), *in_area(&rig, 1, slot));
	}
	CHECK(raises_sigbus(rig.view + (KVM_HELPER_VIEW_PAGES - 1) * PAGE));

	munmap(rig.areas[0].memory, SLOTS * PAGE);
	close(rig.areas[0].fd);
	CHECK_EQ(area_info(rig.areas[1].fd).quota_used, SLOTS);
	CHECK_EQ(*in_area(&rig, 1, 9), first_tag(0, 3));
}
