// SPDX-License-Identifier: GPL-2.0
/*
 * The swap of a batch. By itself this is the portable path: zap the slots,
 * exchange their pages, and let the guests fault. in_place.c spares some slots
 * the zap, and some guests the fault.
 */
#include <linux/nospec.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "helper.h"

struct batch {
	struct kh_side sides[2];
	struct kvm_helper_pair *pairs;	/* our copy */
	u32 count;
};

/* Finds side @s's slots, each of which must exist and be named only once. */
static int find_slots(struct batch *batch, int s)
{
	struct kh_side *side = &batch->sides[s];
	struct kh_area *area = side->area;
	int err = 0;
	u32 i;

	for (i = 0; i < batch->count; i++) {
		u32 index = batch->pairs[i].slot[s];
		struct kh_slot *slot;

		if (index >= area->nr_slots) {
			err = -ERANGE;
			break;
		}
		slot = &area->slots[array_index_nospec(index, area->nr_slots)];
		if (slot->in_batch) {
			err = -ENOTUNIQ;
			break;
		}
		slot->in_batch = true;
		side->moves[i] = (struct kh_move){ .slot = slot, .old_page = slot->page };
	}
	while (i--)
		side->moves[i].slot->in_batch = false;
	return err;
}

static int check_identity(const struct kh_move *move, u32 identity)
{
	return move->slot->identity == identity ? 0 : -ESTALE;
}

static int check_not_logged(const struct kh_move *move, u32 identity)
{
	return move->logged ? -EAGAIN : 0;
}

/* With its PTEs gone, any reference but ours ignores MMU notifiers. */
static int check_not_pinned(const struct kh_move *move, u32 identity)
{
	return page_count(move->old_page) == 1 ? 0 : -EBUSY;
}

/* Takes the pairs that fail @check on either side out of the batch. */
static __always_inline void refuse_failing(struct batch *batch,
					   int (*check)(const struct kh_move *, u32))
{
	u32 i;

	for (i = 0; i < batch->count; i++) {
		struct kvm_helper_pair *pair = &batch->pairs[i];
		struct kh_move *first = &batch->sides[0].moves[i];
		struct kh_move *second = &batch->sides[1].moves[i];

		if (!first->slot)
			continue;
		pair->result = check(first, pair->identity[0]) ?: check(second, pair->identity[1]);
		if (pair->result) {
			first->slot = NULL;
			second->slot = NULL;
		}
	}
}

/* Zaps the slots marked to_zap, a contiguous run at a time: each costs a flush. */
static void zap_marked(struct kh_side *side)
{
	struct kh_area *area = side->area;
	u32 i, first, end;

	for (i = 0; i < side->count; i++) {
		struct kh_slot *slot = side->moves[i].slot;

		if (!slot || !slot->to_zap)
			continue;
		first = kh_slot_index(area, slot);
		while (first && area->slots[first - 1].to_zap)
			first--;
		for (end = first; end < area->nr_slots && area->slots[end].to_zap; end++)
			area->slots[end].to_zap = false;
		kh_unmap(area->inode, first, end - first);
		side->zaps++;
	}
}

/* Zaps the slots whose leaves were (or were not) to be rewritten, and are not yet. */
static void zap_moves(struct kh_side *side, bool rewrite)
{
	u32 i;

	for (i = 0; i < side->count; i++) {
		struct kh_move *move = &side->moves[i];

		if (move->slot && move->rewrite == rewrite && !move->in_place)
			move->slot->to_zap = true;
	}
	zap_marked(side);
}

static void exchange_pages(struct batch *batch)
{
	u32 i;

	for (i = 0; i < batch->count; i++) {
		struct kh_slot *first = batch->sides[0].moves[i].slot;
		struct kh_slot *second = batch->sides[1].moves[i].slot;

		if (!first)
			continue;
		swap(first->page, second->page);
		swap(first->identity, second->identity);
		first->host_mapped = false;
		second->host_mapped = false;
	}
}

static void report_paths(struct batch *batch)
{
	u32 i;

	for (i = 0; i < batch->count; i++) {
		const struct kh_move *first = &batch->sides[0].moves[i];
		const struct kh_move *second = &batch->sides[1].moves[i];

		if (first->slot)
			batch->pairs[i].result = first->in_place && second->in_place ?
				KVM_HELPER_SWAPPED_IN_PLACE : KVM_HELPER_SWAPPED_PORTABLY;
	}
}

/* Cannot fail or be interrupted, so a killed caller leaves no pair half done. */
static void swap_checked(struct batch *batch)
{
	int s;

	refuse_failing(batch, check_identity);
	for (s = 0; s < 2; s++)
		kh_in_place_begin(&batch->sides[s]);
	refuse_failing(batch, check_not_logged);
	for (s = 0; s < 2; s++)
		zap_moves(&batch->sides[s], false);
	refuse_failing(batch, check_not_pinned);

	exchange_pages(batch);

	for (s = 0; s < 2; s++) {
		kh_in_place_commit(&batch->sides[s]);
		/* A leaf that could not be rewritten after all may still exist. */
		zap_moves(&batch->sides[s], true);
		kh_in_place_end(&batch->sides[s]);
	}
	report_paths(batch);
}

static int lock_and_swap(struct kh_view *view, struct batch *batch)
{
	struct kh_area *low = batch->sides[0].area, *high = batch->sides[1].area;
	int err = -EINTR;

	if (low == high)
		return -EINVAL;
	if (low->id > high->id)
		swap(low, high);

	if (mutex_lock_killable(&low->lock))
		return err;
	if (mutex_lock_killable_nested(&high->lock, SINGLE_DEPTH_NESTING))
		goto unlock_low;

	if (low->view != view || high->view != view)
		err = -EPERM;
	else
		err = find_slots(batch, 0) ?: find_slots(batch, 1);
	if (!err)
		swap_checked(batch);

	mutex_unlock(&high->lock);
unlock_low:
	mutex_unlock(&low->lock);
	return err;
}

static int swap_user_pairs(struct kh_view *view, struct batch *batch, void __user *pairs)
{
	size_t size = batch->count * sizeof(*batch->pairs);
	int err;
	u32 i;

	/* Writing them back now finds a read-only buffer before anything moves. */
	if (copy_from_user(batch->pairs, pairs, size) || copy_to_user(pairs, batch->pairs, size))
		return -EFAULT;
	for (i = 0; i < batch->count; i++)
		if (batch->pairs[i].reserved)
			return -EINVAL;

	err = lock_and_swap(view, batch);
	if (err)
		return err;
	return copy_to_user(pairs, batch->pairs, size) ? -EFAULT : 0;
}

int kh_swap(struct kh_view *view, const void __user *arg)
{
	struct kvm_helper_swap request;
	struct batch batch = {};
	struct kh_move *moves;
	int s, err;

	if (copy_from_user(&request, arg, sizeof(request)))
		return -EFAULT;
	if (request.flags || !request.count)
		return -EINVAL;
	if (request.count > KVM_HELPER_MAX_BATCH)
		return -E2BIG;

	/* One allocation: each side's moves, then the pairs. */
	moves = kvmalloc_array(request.count, 2 * sizeof(*moves) + sizeof(*batch.pairs),
			       GFP_KERNEL);
	if (!moves)
		return -ENOMEM;
	batch.count = request.count;
	batch.pairs = (void *)(moves + 2 * batch.count);

	for (s = 0; s < 2; s++) {
		struct kh_side *side = &batch.sides[s];

		side->moves = moves + s * batch.count;
		side->count = batch.count;
		side->area = kh_area_get(request.area_fd[s]);
		err = PTR_ERR_OR_ZERO(side->area);
		if (err)
			goto put_areas;
	}
	err = swap_user_pairs(view, &batch, u64_to_user_ptr(request.pairs));

put_areas:
	while (s--)
		kh_area_put(batch.sides[s].area);
	kvfree(moves);
	return err;
}
