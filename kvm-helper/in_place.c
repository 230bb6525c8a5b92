// SPDX-License-Identifier: GPL-2.0
/*
 * The in-place path: change the frame in KVM's EPT or NPT leaves, flush once.
 *
 * The host PTE cannot be changed that way, so it stays right by being absent.
 * A slot that has one is zapped as on the portable path, and its leaf is then
 * written back with the new frame. From there on the guest never faults, no PTE
 * appears, and that leaf is the slot's only mapping. MMU notifiers still remove
 * it, as they act on addresses whether or not a PTE exists.
 *
 * KVM calls BUG() if it sees a present leaf change frame, and a leaf that no
 * notifier reaches would keep a page that has moved on. Hence the guards; when
 * one fails, the slot is left to the zap.
 */
#include <linux/kvm_host.h>
#include <linux/sched/mm.h>

#include "helper.h"

/* These are private to KVM, and alike in the kernels that Kbuild lists. */
#define SPTE_LARGE		BIT_ULL(7)
#define SPTE_MMU_PRESENT	BIT_ULL(11)
#define SPTE_SUPPRESS_VE	BIT_ULL(63)	/* may be set in an empty entry */
#define SPTE_INDEX_BITS		9

/*
 * If this fault is a vCPU's, returns its VM and where that has the area's slot
 * 0. Learning both here spares the switch any rights over the VMM.
 */
struct kvm *kh_faulting_vm(const struct vm_fault *vmf, u64 *base_gfn)
{
	struct kvm_vcpu *vcpu = kh_in_place ? kvm_get_running_vcpu() : NULL;
	struct kvm_memory_slot *memslot;
	struct kvm_memslots *memslots;
	struct kvm *found = NULL;
	int bucket, srcu_index;

	if (!vcpu || vcpu->kvm->mm != vmf->vma->vm_mm)
		return NULL;

	srcu_index = srcu_read_lock(&vcpu->kvm->srcu);
	memslots = kvm_memslots(vcpu->kvm);
	kvm_for_each_memslot(memslot, bucket, memslots) {
		if ((vmf->address - memslot->userspace_addr) >> PAGE_SHIFT < memslot->npages) {
			*base_gfn = hva_to_gfn_memslot(vmf->address, memslot) - vmf->pgoff;
			found = vcpu->kvm;
		}
	}
	srcu_read_unlock(&vcpu->kvm->srcu, srcu_index);
	return found;
}

/* The guest may move the area, so the latest address counts. */
void kh_remember_vm(struct kh_area *area, struct kvm *kvm, u64 base_gfn)
{
	if (!area->kvm && kvm_get_kvm_safe(kvm))
		WRITE_ONCE(area->kvm, kvm);
	if (area->kvm == kvm)
		area->base_gfn = base_gfn;
}

void kh_forget_vm(struct kh_area *area)
{
	if (area->kvm)
		kvm_put_kvm(area->kvm);
}

struct root {
	u64 *table;
	int level;
};

/* Finds the TDP MMU's root, if it may be edited now. Needs mmu_lock for writing. */
static bool find_root(struct kvm *kvm, struct root *root)
{
	struct kvm_vcpu *vcpu = kvm_get_vcpu(kvm, 0);
	union kvm_mmu_page_role role;
	hpa_t hpa;

	if (!vcpu || kvm->vm_dead || kvm->mmu_invalidate_in_progress)
		return false;
	/* The shadow MMU keeps reverse maps. With it, this list is never initialised. */
	if (!kvm->arch.tdp_mmu_roots.next || list_empty(&kvm->arch.tdp_mmu_roots))
		return false;
	/* KVM write-protects a nested guest's tables, which a saved leaf would undo. */
	if (kvm->arch.indirect_shadow_pages)
		return false;
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 12, 0)
	if (kvm->arch.vm_type != KVM_X86_DEFAULT_VM)
		return false;
#endif

	/* A vCPU must take mmu_lock to drop its root, and drops it to change level. */
	hpa = READ_ONCE(vcpu->arch.root_mmu.root.hpa);
	/* A valid root was stored after its role. */
	smp_rmb();
	role.word = READ_ONCE(vcpu->arch.root_mmu.root_role.word);
	if (!VALID_PAGE(hpa) || !role.direct || role.smm || role.guest_mode || role.level < 4)
		return false;

	root->table = __va(hpa);
	root->level = role.level;
	return true;
}

/* Returns the last-level entry for @gfn, or NULL if there is no table for it. */
static u64 *find_leaf(const struct root *root, gfn_t gfn)
{
	int shift = (root->level - 1) * SPTE_INDEX_BITS;
	u64 *table = root->table;

	if (gfn >> (shift + SPTE_INDEX_BITS))
		return NULL;

	for (; shift; shift -= SPTE_INDEX_BITS) {
		u64 entry = READ_ONCE(table[(gfn >> shift) % BIT(SPTE_INDEX_BITS)]);

		if (!(entry & SPTE_MMU_PRESENT) || (entry & SPTE_LARGE))
			return NULL;
		table = __va(entry & PTE_PFN_MASK);
	}
	return &table[gfn % BIT(SPTE_INDEX_BITS)];
}

static bool leaf_maps(u64 leaf, struct page *page)
{
	return (leaf & SPTE_MMU_PRESENT) && (leaf & PTE_PFN_MASK) == PFN_PHYS(page_to_pfn(page));
}

static u64 leaf_with(u64 leaf, struct page *page)
{
	return (leaf & ~PTE_PFN_MASK) | PFN_PHYS(page_to_pfn(page));
}

static gfn_t move_gfn(const struct kh_side *side, const struct kh_move *move)
{
	return side->area->base_gfn + kh_slot_index(side->area, move->slot);
}

/*
 * Whether the VMM has this very slot at @hva, so that a zap of the slot reaches
 * the leaf. Counting invalidations cannot tell: an munmap() just before our zap
 * would pass for it. @vma caches the last lookup.
 */
static bool slot_is_at(const struct kh_side *side, const struct kh_move *move,
		       unsigned long hva, struct vm_area_struct **vma)
{
	if (!*vma || hva < (*vma)->vm_start || hva >= (*vma)->vm_end)
		*vma = vma_lookup(side->kvm->mm, hva);

	return *vma && (*vma)->vm_file == side->area->file &&
	       (*vma)->vm_pgoff + ((hva - (*vma)->vm_start) >> PAGE_SHIFT) ==
	       kh_slot_index(side->area, move->slot);
}

static void survey(struct kh_side *side)
{
	struct kvm_memslots *memslots = kvm_memslots(side->kvm);
	struct vm_area_struct *vma = NULL;
	struct kvm *kvm = side->kvm;
	struct root root = {};
	bool editable;
	u32 i;

	write_lock(&kvm->mmu_lock);
	side->invalidate_seq = kvm->mmu_invalidate_seq;
	side->memslot_generation = memslots->generation;
	editable = !(side->memslot_generation & KVM_MEMSLOT_GEN_UPDATE_IN_PROGRESS) &&
		   find_root(kvm, &root);

	for (i = 0; i < side->count; i++) {
		struct kh_move *move = &side->moves[i];
		struct kvm_memory_slot *memslot;
		u64 *entry, leaf;
		gfn_t gfn;

		if (!move->slot)
			continue;
		gfn = move_gfn(side, move);
		memslot = __gfn_to_memslot(memslots, gfn);
		if (!memslot || (memslot->flags & KVM_MEMSLOT_INVALID) ||
		    !slot_is_at(side, move, __gfn_to_hva_memslot(memslot, gfn), &vma))
			continue;
		move->logged = memslot->flags & KVM_MEM_LOG_DIRTY_PAGES;

		entry = editable ? find_leaf(&root, gfn) : NULL;
		leaf = entry ? READ_ONCE(*entry) : 0;
		if (leaf_maps(leaf, move->old_page)) {
			move->leaf = leaf;
			move->rewrite = !move->slot->host_mapped;
		}
	}
	write_unlock(&kvm->mmu_lock);
}

/*
 * Notes which slots have a leaf. Until kh_in_place_end(), mmap_lock holds the
 * VMM's mappings still, and SRCU holds back what follows a memslot change.
 */
void kh_in_place_begin(struct kh_side *side)
{
	struct kvm *kvm = side->area->kvm;

	if (!kvm || !mmget_not_zero(kvm->mm))
		return;
	if (!mmap_read_trylock(kvm->mm)) {
		mmput_async(kvm->mm);
		return;
	}
	side->kvm = kvm;
	side->srcu_index = srcu_read_lock(&kvm->srcu);
	__release(&kvm->srcu);	/* sparse cannot follow a conditional lock */
	survey(side);
}

/* The processor and KVM's lockless paths may set other bits meanwhile. */
static bool rewrite_leaf(u64 *entry, const struct kh_move *move)
{
	u64 leaf = READ_ONCE(*entry);

	while (leaf_maps(leaf, move->old_page))
		if (try_cmpxchg64(entry, &leaf, leaf_with(leaf, move->slot->page)))
			return true;
	return false;
}

static void write_back_leaf(struct kvm *kvm, u64 *entry, const struct kh_move *move)
{
	u64 empty = READ_ONCE(*entry);

	if (!(empty & ~SPTE_SUPPRESS_VE) &&
	    try_cmpxchg64(entry, &empty, leaf_with(move->leaf, move->slot->page)))
		atomic64_inc(&kvm->stat.pages_4k);
}

/* Points the surveyed leaves at the pages that are now in their slots. */
void kh_in_place_commit(struct kh_side *side)
{
	struct kvm *kvm = side->kvm;
	bool undisturbed, flush = false;
	struct root root;
	u32 i;

	if (!kvm)
		return;

	write_lock(&kvm->mmu_lock);
	if (kvm_memslots(kvm)->generation != side->memslot_generation || !find_root(kvm, &root))
		goto unlock;
	/* A saved leaf is good only if nothing but our own zaps came between. */
	undisturbed = kvm->mmu_invalidate_seq == side->invalidate_seq + side->zaps;

	for (i = 0; i < side->count; i++) {
		struct kh_move *move = &side->moves[i];
		u64 *entry;

		if (!move->slot || !move->leaf)
			continue;
		entry = find_leaf(&root, move_gfn(side, move));
		if (!entry)
			continue;
		if (move->rewrite) {
			move->in_place = rewrite_leaf(entry, move);
			flush = true;
		} else if (undisturbed) {
			write_back_leaf(kvm, entry, move);
		}
	}
unlock:
	/* Before unlocking: a zap that finds no leaf takes the TLBs to be clean. */
	if (flush && !__is_defined(KH_TEST_OMIT_FLUSH))
		kvm_flush_remote_tlbs(kvm);
	write_unlock(&kvm->mmu_lock);
}

void kh_in_place_end(struct kh_side *side)
{
	struct kvm *kvm = side->kvm;

	if (!kvm)
		return;
	__acquire(&kvm->srcu);
	srcu_read_unlock(&kvm->srcu, side->srcu_index);
	mmap_read_unlock(kvm->mm);
	/* If the VMM died meanwhile, its teardown must not run under our locks. */
	mmput_async(kvm->mm);
}
