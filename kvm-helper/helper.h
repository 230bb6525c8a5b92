/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Lock order: mmap_lock, area->lock (lower id first), then either view->lock or
 * KVM's mmu_lock. Fault handlers take the two mutexes, so user memory is never
 * touched under them, and mmap_lock is only ever tried.
 */
#ifndef KVM_HELPER_H
#define KVM_HELPER_H

#include <linux/fs.h>
#include <linux/mm.h>
#include <linux/mutex.h>
#include <linux/version.h>

#include "uapi/kvm_helper.h"

struct kvm;
struct kh_quota;
struct kh_view;

struct kh_slot {
	struct page *page;
	u32 identity;
	/*
	 * A host PTE may have existed since the last zap. While this is clear,
	 * the only way to the page through the area is a leaf that we wrote.
	 */
	bool host_mapped;
	/* Scratch marks, clear whenever area->lock is free. */
	bool in_batch;
	bool to_zap;
};

struct kh_area {
	u64 id;
	struct file *file;
	struct inode *inode;		/* owns file->f_mapping */
	struct mem_cgroup *memcg;	/* the opener's */
	struct kh_quota *quota;

	struct mutex lock;		/* guards all below */
	u32 nr_slots;			/* set once, after slots */
	struct kh_slot *slots;
	struct kh_view *view;
	struct list_head view_link;	/* under view->lock */
	struct kvm *kvm;		/* the first VM to touch the area */
	u64 base_gfn;			/* of slot 0; a hint, checked at each use */
};

/* One area's half of one pair. */
struct kh_move {
	struct kh_slot *slot;		/* NULL once the pair is refused */
	struct page *old_page;
	u64 leaf;			/* KVM's leaf for old_page, or 0 */
	bool logged;			/* KVM logs writes to the slot */
	bool rewrite;			/* leaf is the only mapping: no zap needed */
	bool in_place;			/* the leaf was rewritten */
};

/* One area's half of a batch. */
struct kh_side {
	struct kh_area *area;
	struct kh_move *moves;
	u32 count;
	unsigned long zaps;

	/* Set between kh_in_place_begin() and kh_in_place_end(), if usable. */
	struct kvm *kvm;
	int srcu_index;
	unsigned long invalidate_seq;
	u64 memslot_generation;
};

static inline u32 kh_slot_index(const struct kh_area *area,
				const struct kh_slot *slot)
{
	return slot - area->slots;
}

static inline u32 kh_area_size(const struct kh_area *area)
{
	/* Pairs with the release in area_populate(). */
	return smp_load_acquire(&area->nr_slots);
}

static inline void kh_vma_add_flags(struct vm_area_struct *vma, vm_flags_t flags)
{
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)
	vm_flags_set(vma, flags);
#else
	vma->vm_flags |= flags;
#endif
}

/* area.c */
extern const struct file_operations kh_area_fops;
struct kh_area *kh_area_get(int fd);
void kh_area_put(struct kh_area *area);

/* pages.c */
int kh_pages_init(void);
void kh_pages_exit(void);
struct inode *kh_inode_new(void);
struct page *kh_page_alloc(void);
void kh_page_free(struct page *page);
void kh_unmap(struct inode *inode, pgoff_t first, pgoff_t count);

/* quota.c */
struct kh_quota *kh_quota_get(kuid_t uid);
void kh_quota_put(struct kh_quota *quota);
int kh_quota_charge(struct kh_quota *quota, unsigned long pages);
void kh_quota_refund(struct kh_quota *quota, unsigned long pages);
void kh_quota_report(struct kh_quota *quota, struct kvm_helper_info *info);

/* swap.c */
int kh_swap(struct kh_view *view, const void __user *arg);

/* view.c */
int kh_view_create(void);

/* main.c */
extern bool kh_in_place;

/* in_place.c, which Kbuild includes only for kernels whose KVM it knows. */
#ifdef KH_HAVE_IN_PLACE
struct kvm *kh_faulting_vm(const struct vm_fault *vmf, u64 *base_gfn);
void kh_remember_vm(struct kh_area *area, struct kvm *kvm, u64 base_gfn);
void kh_forget_vm(struct kh_area *area);
void kh_in_place_begin(struct kh_side *side);
void kh_in_place_commit(struct kh_side *side);
void kh_in_place_end(struct kh_side *side);
#else
static inline struct kvm *kh_faulting_vm(const struct vm_fault *vmf, u64 *base_gfn)
{
	return NULL;
}

static inline void kh_remember_vm(struct kh_area *area, struct kvm *kvm, u64 base_gfn) {}
static inline void kh_forget_vm(struct kh_area *area) {}
static inline void kh_in_place_begin(struct kh_side *side) {}
static inline void kh_in_place_commit(struct kh_side *side) {}
static inline void kh_in_place_end(struct kh_side *side) {}
#endif

#endif
