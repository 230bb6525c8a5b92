/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * The interface of /dev/kvm-helper. docs/internals/kvm-helper.md explains how it is used.
 *
 * An area is one open of the device; its first mmap() sets its size. A slot is
 * a page-sized position in an area. A swap exchanges the pages in two slots.
 *
 * A view gives each page of the areas attached to it an identity, and shows the
 * page at offset identity * page size for as long as it is in an attached area.
 *
 * Reserved fields and flags must be zero (EINVAL). A descriptor that should be
 * an area and is not gives EBADF; an area not attached to the view, EPERM.
 */
#ifndef _UAPI_KVM_HELPER_H
#define _UAPI_KVM_HELPER_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define KVM_HELPER_VERSION	1

/* The most pairs in one swap. */
#define KVM_HELPER_MAX_BATCH	512

/* Every identity is below this, so one mapping of this many pages shows all. */
#define KVM_HELPER_VIEW_PAGES	4194304

/* The in-place path is turned on. */
#define KVM_HELPER_INFO_IN_PLACE	1
/* A KVM guest has touched the area, so the in-place path knows its VM. */
#define KVM_HELPER_INFO_VM_KNOWN	2
/* The area is attached to a view. */
#define KVM_HELPER_INFO_ATTACHED	4

struct kvm_helper_info {
	__u32 version;		/* KVM_HELPER_VERSION */
	__u32 flags;		/* KVM_HELPER_INFO_* */
	__u64 area_id;		/* never reused while the module is loaded */
	__u64 slots;		/* 0 until the first mmap(), then fixed */
	__u64 quota_pages;	/* what the opener's user may have in all */
	__u64 quota_used;	/* what that user has now */
};

struct kvm_helper_attach {
	__s32 area_fd;
	__u32 slots;		/* the area's size, and the table's length */
	__u64 identities;	/* __u32[slots], out: the page in each slot */
};

struct kvm_helper_detach {
	__s32 area_fd;
	__u32 reserved;
};

/*
 * A pair's result is one of these two, or a negative errno if it was refused
 * and both pages stayed where they were:
 *   -EBUSY   something holds one of the pages (O_DIRECT, VFIO, a racing fault)
 *   -EAGAIN  KVM logs writes to one of the slots, and would miss the swap
 *   -ESTALE  a slot does not hold the page that the caller named
 */
#define KVM_HELPER_SWAPPED_IN_PLACE	1	/* neither guest will fault */
#define KVM_HELPER_SWAPPED_PORTABLY	2

struct kvm_helper_pair {
	__u32 slot[2];		/* in the first and the second area */
	__u32 identity[2];	/* the pages in those slots before the swap */
	__s32 result;		/* out */
	__u32 reserved;
};

struct kvm_helper_swap {
	__s32 area_fd[2];
	__u32 count;
	__u32 flags;
	__u64 pairs;		/* struct kvm_helper_pair[count] */
};

#define KVM_HELPER_IOCTL_TYPE	0xB9

/* On an area. */
#define KVM_HELPER_GET_INFO \
	_IOR(KVM_HELPER_IOCTL_TYPE, 0x40, struct kvm_helper_info)

/*
 * On any area, with argument 0. Returns the close-on-exec descriptor of a new,
 * empty view, which has no tie to that area.
 */
#define KVM_HELPER_CREATE_VIEW	_IO(KVM_HELPER_IOCTL_TYPE, 0x41)

/*
 * On a view. Keeps the area alive until it is detached or the view is gone.
 *   ENODATA  the area has no size yet
 *   EINVAL   slots is not the area's size
 *   EEXIST   the area is attached to this view already
 *   EBUSY    the area is attached to another view
 *   ENOSPC   the view has too few identities left
 */
#define KVM_HELPER_ATTACH \
	_IOW(KVM_HELPER_IOCTL_TYPE, 0x42, struct kvm_helper_attach)

/*
 * On a view. The pages now in the area leave the view: touching them raises
 * SIGBUS until a later attach reuses their identities.
 */
#define KVM_HELPER_DETACH \
	_IOW(KVM_HELPER_IOCTL_TYPE, 0x43, struct kvm_helper_detach)

/*
 * On a view. Returns 0 with a result in every pair, once neither VM can reach a
 * page that it gave away. After an error nothing was swapped, unless the caller
 * unmapped the pairs during the call (EFAULT).
 *   E2BIG     count is above KVM_HELPER_MAX_BATCH
 *   EINVAL    count is 0, or both descriptors are one area
 *   ERANGE    a slot is outside its area
 *   ENOTUNIQ  a slot is named twice
 */
#define KVM_HELPER_SWAP \
	_IOW(KVM_HELPER_IOCTL_TYPE, 0x44, struct kvm_helper_swap)

#endif
