/* Checks of the swap that need no guest. */
#include "check.h"

static struct rig rig;

static int try_swap(struct kvm_helper_pair *pairs, uint32_t count)
{
	return swap_raw(rig.view_fd, rig.areas[0].fd, rig.areas[1].fd, pairs, count);
}

DEFINE_CHECK(a_swap_changes_every_mapping_of_the_areas_and_not_the_view)
{
	volatile uint32_t *page, *alias;

	rig_open(&rig);
	rig_check_unmoved(&rig);
	page = in_view(&rig, 0, 0);
	alias = map_shared(rig.areas[0].fd, 1);
	CHECK_EQ(*alias, first_tag(0, 0));

	CHECK_EQ(rig_swap_one(&rig, 0, 7), KVM_HELPER_SWAPPED_PORTABLY);
	CHECK_EQ(*alias, first_tag(1, 7));
	CHECK_EQ(*in_area(&rig, 1, 7), first_tag(0, 0));
	page[1] = 42;
	CHECK_EQ(in_area(&rig, 1, 7)[1], 42);
	rig_check_pages(&rig);
}

DEFINE_CHECK(a_slot_out_of_range_or_repeated_refuses_the_batch)
{
	struct kvm_helper_pair pairs[2];

	rig_open(&rig);
	for (int side = 0; side < 2; side++) {
		pairs[0] = rig_pair(&rig, 1, 1);
		pairs[1] = rig_pair(&rig, 2, 2);
		pairs[1].slot[side] = SLOTS;
		REFUSED(try_swap(pairs, 2), ERANGE);
		pairs[1].slot[side] = UINT32_MAX;
		REFUSED(try_swap(pairs, 2), ERANGE);
		pairs[1].slot[side] = 1;
		REFUSED(try_swap(pairs, 2), ENOTUNIQ);
	}
	rig_check_unmoved(&rig);
	CHECK(rig_swap_one(&rig, 1, 1) > 0);
}

DEFINE_CHECK(a_foreign_descriptor_or_an_area_swapped_with_itself_is_refused)
{
	struct kvm_helper_pair pair;
	int own;

	rig_open(&rig);
	pair = rig_pair(&rig, 0, 1);
	own = rig.areas[0].fd;
	int foreign[] = { -1, 999, rig.view_fd, open("/dev/null", O_RDWR), open("/dev/kvm-helper", O_PATH) };

	for (size_t i = 0; i < sizeof(foreign) / sizeof(*foreign); i++) {
		REFUSED(swap_raw(rig.view_fd, own, foreign[i], &pair, 1), EBADF);
		REFUSED(swap_raw(rig.view_fd, foreign[i], own, &pair, 1), EBADF);
	}
	REFUSED(swap_raw(rig.view_fd, own, open_area(), &pair, 1), EPERM);
	REFUSED(swap_raw(rig.view_fd, own, own, &pair, 1), EINVAL);
	REFUSED(swap_raw(rig.view_fd, own, dup(own), &pair, 1), EINVAL);
	rig_check_unmoved(&rig);
}

DEFINE_CHECK(an_oversized_or_malformed_batch_is_refused)
{
	struct kvm_helper_pair *pairs = map_shared(-1, 4);

	rig_open(&rig);
	pairs[0] = rig_pair(&rig, 0, 0);
	struct kvm_helper_swap flagged = { { rig.areas[0].fd, rig.areas[1].fd }, 1, 1, (uintptr_t)pairs };

	REFUSED(try_swap(pairs, KVM_HELPER_MAX_BATCH + 1), E2BIG);
	REFUSED(try_swap(pairs, UINT32_MAX), E2BIG);
	REFUSED(try_swap(pairs, 0), EINVAL);
	REFUSED(try_swap(NULL, 1), EFAULT);
	REFUSED(ioctl(rig.view_fd, KVM_HELPER_SWAP, NULL), EFAULT);
	REFUSED(ioctl(rig.view_fd, KVM_HELPER_SWAP, &flagged), EINVAL);
	pairs[1].reserved = 1;
	REFUSED(try_swap(pairs, 2), EINVAL);
	CHECK_EQ(mprotect(pairs, PAGE, PROT_READ), 0);
	REFUSED(try_swap(pairs, 1), EFAULT);
	rig_check_unmoved(&rig);
}

DEFINE_CHECK(a_pinned_or_misnamed_page_stays_while_the_rest_are_swapped)
{
	struct kvm_helper_pair pairs[4];
	int pins[2];
	uint32_t tag;

	rig_open(&rig);
	for (int i = 0; i < 4; i++)
		pairs[i] = rig_pair(&rig, i, i);
	for (int side = 0; side < 2; side++)
		pins[side] = pin_page((void *)in_area(&rig, side, side));
	pairs[2].identity[1]++;

	rig_swap(&rig, pairs, 4);
	CHECK_EQ(pairs[0].result, -EBUSY);
	CHECK_EQ(pairs[1].result, -EBUSY);
	CHECK_EQ(pairs[2].result, -ESTALE);
	CHECK_EQ(pairs[3].result, KVM_HELPER_SWAPPED_PORTABLY);
	rig_check_pages(&rig);

	close(pins[0]);
	CHECK(rig_swap_one(&rig, 0, 0) > 0);
	rig_close(&rig);
	CHECK_EQ(read(pins[1], &tag, sizeof(tag)), sizeof(tag));
	CHECK_EQ(tag, first_tag(1, 1));
}

static _Noreturn void swap_until_killed(volatile int *batches)
{
	struct kvm_helper_pair pairs[SLOTS];

	rig_open_view(&rig);
	for (;; ++*batches) {
		for (uint32_t i = 0; i < SLOTS; i++)
			pairs[i] = rig_pair(&rig, i, (i + *batches) % SLOTS);
		rig_swap(&rig, pairs, SLOTS);
	}
}

DEFINE_CHECK(a_new_switch_finds_every_page_after_one_is_killed_in_mid_swap)
{
	volatile int *batches = map_shared(-1, 1);

	rig_open(&rig);
	for (int round = 0; round < 30; round++) {
		int status;
		pid_t child;

		rig_close_view(&rig);
		*batches = 0;
		child = fork();
		CHECK(child >= 0);
		if (!child)
			swap_until_killed(batches);
		while (*batches <= round) {
			CHECK_EQ(waitpid(child, &status, WNOHANG), 0);
			usleep(100);
		}
		kill(child, SIGKILL);
		CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
		rig_open_view(&rig);
		rig_check_pages(&rig);
	}
	rig_close(&rig);
	CHECK_EQ(area_info(open_area()).quota_used, 0);
}

/* Swaps a slot of its own an even number of times, naming area `first` first. */
static void *swap_to_and_fro(void *argument)
{
	uint32_t first = (uintptr_t)argument;
	struct area *one = &rig.areas[first], *other = &rig.areas[!first];
	uint32_t identities[2] = { one->identities[first], other->identities[first] };

	for (int i = 0; i < 10000; i++) {
		struct kvm_helper_pair pair = {
			.slot = { first, first },
			.identity = { identities[i % 2], identities[!(i % 2)] },
		};

		CHECK_EQ(swap_raw(rig.view_fd, one->fd, other->fd, &pair, 1), 0);
		CHECK_EQ(pair.result, KVM_HELPER_SWAPPED_PORTABLY);
	}
	return NULL;
}

DEFINE_CHECK(swaps_that_name_the_areas_in_opposite_orders_do_not_deadlock)
{
	pthread_t thread;

	rig_open(&rig);
	CHECK_EQ(pthread_create(&thread, NULL, swap_to_and_fro, (void *)1), 0);
	swap_to_and_fro(NULL);
	pthread_join(thread, NULL);
	rig_check_unmoved(&rig);
}
