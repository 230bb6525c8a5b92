/*
 * Swaps against two spinning guests, while their VMM disturbs their mappings.
 *
 * The guests share one processor and the swapper has the other, so that one
 * guest is running, with a warm TLB, during nearly every swap.
 */
#include <sched.h>
#include <stdatomic.h>
#include <sys/prctl.h>

#include "guest.h"

#define BATCHES 10000
#define COUNT 4

static const uint32_t slots[COUNT] = { 8, 9, 10, 11 };
static struct rig rig;
static struct guest guests[2];
static atomic_uint batches;
static atomic_bool finished;

static void move_to_cpu(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	CHECK_EQ(sched_setaffinity(0, sizeof(set), &set), 0);
}

static void *spin(void *guest)
{
	move_to_cpu(1);
	guest_run(guest);
	return NULL;
}

/* Counts batches rather than time, so that a slow machine is disturbed no more often. */
static void pause_disturbing(void)
{
	for (unsigned int until = batches + 16; batches < until && !finished;)
		usleep(2000);
}

static void *disturb(void *spare)
{
	for (unsigned int seed = 1; !finished; pause_disturbing()) {
		int side = rand_r(&seed) % 2;
		volatile uint32_t *page = in_area(&rig, side, slots[rand_r(&seed) % COUNT]);
		int choice = rand_r(&seed) % 16;

		if (choice < 7) {
			(void)*page;
		} else if (choice < 15) {
			CHECK_EQ(madvise((void *)page, PAGE, MADV_DONTNEED), 0);
		} else {
			/* Deleting a memslot makes KVM drop all its page tables. */
			guest_set_memslot(&guests[side], SPARE_MEMSLOT, 2 * AREA_ADDRESS, spare, 1, 0);
			guest_set_memslot(&guests[side], SPARE_MEMSLOT, 2 * AREA_ADDRESS, spare, 0, 0);
		}
	}
	return NULL;
}

static bool has_checked(int side)
{
	return guests[side].mailbox->checked == guests[side].mailbox->epoch;
}

static uint32_t stale_pages(void)
{
	return guests[0].mailbox->stale + guests[1].mailbox->stale;
}

static void swap_under_guests(struct kvm_helper_pair *pairs)
{
	for (int side = 0; side < 2; side++)
		guests[side].mailbox->epoch++;
	rig_swap(&rig, pairs, COUNT);
	for (int side = 0; side < 2; side++) {
		guest_expect_present_tags(&guests[side]);
		guests[side].mailbox->epoch++;
	}
	/* Sleeping frees a real processor for the guests on a busy machine. */
	for (int spins = 0; !has_checked(0) && !has_checked(1); spins++)
		if (spins > 2000)
			usleep(20);
}

DEFINE_CHECK(spinning_guests_never_see_a_stale_page)
{
	unsigned int in_place = 0, portably = 0, checks[2] = { 0, 0 };
	pthread_t threads[3];

	move_to_cpu(0);
	prctl(PR_SET_TIMERSLACK, 1);
	rig_open(&rig);
	for (int side = 0; side < 2; side++) {
		guest_open(&guests[side], &rig, side);
		guest_watch(&guests[side], COUNT, slots);
		guests[side].mailbox->halt = 0;
		CHECK_EQ(pthread_create(&threads[side], NULL, spin, &guests[side]), 0);
	}
	CHECK_EQ(pthread_create(&threads[2], NULL, disturb, map_shared(-1, 1)), 0);

	for (batches = 0; batches < BATCHES && !stale_pages(); batches++) {
		struct kvm_helper_pair pairs[COUNT];

		for (int i = 0; i < COUNT; i++)
			pairs[i] = rig_pair(&rig, slots[i], slots[(i + batches) % COUNT]);
		swap_under_guests(pairs);
		for (int i = 0; i < COUNT; i++) {
			CHECK(pairs[i].result > 0 || pairs[i].result == -EBUSY);
			in_place += pairs[i].result == KVM_HELPER_SWAPPED_IN_PLACE;
			portably += pairs[i].result == KVM_HELPER_SWAPPED_PORTABLY;
		}
		for (int side = 0; side < 2; side++)
			checks[side] += has_checked(side);
	}

	finished = true;
	guests[0].mailbox->halt = guests[1].mailbox->halt = 1;
	for (int i = 0; i < 3; i++)
		pthread_join(threads[i], NULL);
	printf("batches=%u in_place=%u portably=%u first_checks=%u second_checks=%u stale=%u\n",
	       batches, in_place, portably, checks[0], checks[1], stale_pages());
	CHECK_EQ(stale_pages(), 0);
	rig_check_pages(&rig);
}
