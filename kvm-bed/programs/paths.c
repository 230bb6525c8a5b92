/* Checks of what each path costs a guest, and of the in-place path's guards. */
#include "guest.h"

#define BATCH 32
#define IN_PLACE KVM_HELPER_SWAPPED_IN_PLACE
#define PORTABLY KVM_HELPER_SWAPPED_PORTABLY

static struct rig rig;
static struct guest guests[2];
static uint32_t slots[BATCH];

static void guests_see_their_pages(void)
{
	for (int side = 0; side < 2; side++) {
		volatile struct mailbox *mailbox = guests[side].mailbox;

		guest_expect_present_tags(&guests[side]);
		mailbox->epoch += 2;
		guest_run(&guests[side]);
		CHECK_EQ(mailbox->stale, 0);
		/* What the guest wrote must have landed in the same page. */
		CHECK_EQ(in_view(&rig, side, slots[0])[1], mailbox->epoch);
	}
}

/* Lays the batch out in runs of `run` slots, with gaps between. */
static void use_runs_of(int run)
{
	for (int i = 0; i < BATCH; i++)
		slots[i] = i + i / run;
	for (int side = 0; side < 2; side++)
		guest_watch(&guests[side], BATCH, slots);
	guests_see_their_pages();
}

static void start(void)
{
	rig_open(&rig);
	for (int side = 0; side < 2; side++)
		guest_open(&guests[side], &rig, side);
	use_runs_of(BATCH);
}

/* The pairs are shuffled: the helper must find the runs itself. */
static void swap_batch(int result)
{
	struct kvm_helper_pair pairs[BATCH];

	for (int i = 0; i < BATCH; i++)
		pairs[i] = rig_pair(&rig, slots[i * 5 % BATCH], slots[i * 7 % BATCH]);
	rig_swap(&rig, pairs, BATCH);
	for (int i = 0; i < BATCH; i++)
		CHECK_EQ(pairs[i].result, result);
}

static void swap_and_look(int result)
{
	swap_batch(result);
	guests_see_their_pages();
}

/* A page's first swap after a fault takes its host PTE away. */
static void reach_in_place(void)
{
	swap_and_look(PORTABLY);
	swap_and_look(IN_PLACE);
}

static void check_cost(int result, uint64_t want_faults, uint64_t want_flushes)
{
	uint64_t faults[2], flushes[2];

	for (int side = 0; side < 2; side++) {
		faults[side] = kvm_statistic(guests[side].vcpu_stats, "pf_taken");
		flushes[side] = kvm_statistic(guests[side].vm_stats, "remote_tlb_flush_requests");
	}
	swap_and_look(result);
	for (int side = 0; side < 2; side++) {
		CHECK_EQ(kvm_statistic(guests[side].vcpu_stats, "pf_taken") - faults[side], want_faults);
		CHECK_EQ(kvm_statistic(guests[side].vm_stats, "remote_tlb_flush_requests") - flushes[side],
			 want_flushes);
	}
}

DEFINE_CHECK(a_portable_batch_costs_a_fault_a_page_and_a_flush_a_run)
{
	start();
	for (int run = BATCH; run; run /= 2) {
		use_runs_of(run);
		check_cost(PORTABLY, BATCH, BATCH / run);
		check_cost(PORTABLY, BATCH, BATCH / run);
	}
}

DEFINE_CHECK(an_in_place_batch_costs_no_fault_and_one_flush)
{
	uint64_t leaves;

	start();
	CHECK_EQ(area_info(rig.areas[0].fd).flags & 3, KVM_HELPER_INFO_IN_PLACE | KVM_HELPER_INFO_VM_KNOWN);
	leaves = kvm_statistic(guests[0].vm_stats, "pages_4k");
	check_cost(PORTABLY, 0, 1);
	check_cost(IN_PLACE, 0, 1);
	CHECK_EQ(kvm_statistic(guests[0].vm_stats, "pages_4k"), leaves);

	use_runs_of(1);
	rig_check_pages(&rig);
	check_cost(PORTABLY, 0, BATCH);
	check_cost(IN_PLACE, 0, 1);
}

DEFINE_CHECK(without_the_tdp_mmu_swaps_are_portable)
{
	start();
	CHECK(area_info(rig.areas[0].fd).flags & KVM_HELPER_INFO_VM_KNOWN);
	for (int i = 0; i < 3; i++)
		swap_and_look(PORTABLY);
}

DEFINE_CHECK(a_page_that_the_vmm_touched_or_pinned_is_not_swapped_in_place)
{
	int pin;

	start();
	reach_in_place();
	rig_check_pages(&rig);
	reach_in_place();

	pin = pin_page((void *)in_area(&rig, 1, 4));
	CHECK_EQ(rig_swap_one(&rig, 4, 4), -EBUSY);
	guests_see_their_pages();
	close(pin);
	CHECK_EQ(rig_swap_one(&rig, 4, 4), PORTABLY);
	guests_see_their_pages();
	rig_check_pages(&rig);
}

DEFINE_CHECK(a_slot_whose_writes_are_logged_is_refused)
{
	start();
	reach_in_place();
	guest_set_memslot(&guests[1], AREA_MEMSLOT, AREA_ADDRESS, rig.areas[1].memory, SLOTS, KVM_MEM_LOG_DIRTY_PAGES);
	swap_and_look(-EAGAIN);
	guest_set_memslot(&guests[1], AREA_MEMSLOT, AREA_ADDRESS, rig.areas[1].memory, SLOTS, 0);
	CHECK(rig_swap_one(&rig, 0, 0) > 0);
	guests_see_their_pages();
}

DEFINE_CHECK(the_in_place_path_follows_a_moved_area_and_a_restarted_switch)
{
	start();
	reach_in_place();
	guest_set_memslot(&guests[0], AREA_MEMSLOT, 2 * AREA_ADDRESS, rig.areas[0].memory, SLOTS, 0);
	for (int i = 0; i < BATCH; i++)
		guests[0].mailbox->addresses[i] += AREA_ADDRESS;
	swap_and_look(PORTABLY);
	reach_in_place();

	rig_close_view(&rig);
	rig_open_view(&rig);
	swap_and_look(IN_PLACE);
}

/* The leaf then holds the expected frame, yet no zap of the area would reach it. */
DEFINE_CHECK(a_leaf_that_does_not_come_from_the_area_is_left_alone)
{
	off_t offset;

	start();
	reach_in_place();
	offset = rig.areas[0].identities[0] * PAGE;
	CHECK(mmap(rig.areas[0].memory, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, rig.view_fd, offset) !=
	      MAP_FAILED);
	guests_see_their_pages();

	CHECK_EQ(rig_swap_one(&rig, 0, 0), PORTABLY);
	guest_run(&guests[0]);
	CHECK_EQ(guests[0].mailbox->stale, 0);
}

DEFINE_CHECK(an_area_whose_vmm_has_died_can_still_be_swapped)
{
	int status;

	rig_open(&rig);
	if (!fork()) {
		for (int side = 0; side < 2; side++) {
			rig.areas[side].memory = map_shared(rig.areas[side].fd, SLOTS);
			guest_open(&guests[side], &rig, side);
		}
		rig.view = map_shared(rig.view_fd, KVM_HELPER_VIEW_PAGES);
		use_runs_of(BATCH);
		exit(0);
	}
	CHECK(wait(&status) > 0 && !status);
	CHECK(area_info(rig.areas[0].fd).flags & KVM_HELPER_INFO_VM_KNOWN);
	CHECK_EQ(rig_swap_one(&rig, 0, 1), PORTABLY);
	rig_check_pages(&rig);
}
