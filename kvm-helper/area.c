// SPDX-License-Identifier: GPL-2.0
/* Areas: the device's file operations. */
#include <linux/cred.h>
#include <linux/file.h>
#include <linux/memcontrol.h>
#include <linux/module.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "helper.h"

static atomic64_t last_area_id;

struct kh_area *kh_area_get(int fd)
{
	struct file *file = fget(fd);

	if (!file)
		return ERR_PTR(-EBADF);
	if (file->f_op != &kh_area_fops) {
		fput(file);
		return ERR_PTR(-EBADF);
	}
	return file->private_data;
}

void kh_area_put(struct kh_area *area)
{
	fput(area->file);
}

static void free_slots(struct kh_slot *slots, u32 count)
{
	u32 i;

	for (i = 0; i < count; i++) {
		kh_page_free(slots[i].page);
		cond_resched();
	}
	kvfree(slots);
}

static struct kh_slot *alloc_slots(u32 count)
{
	struct kh_slot *slots;
	u32 i;

	slots = kvcalloc(count, sizeof(*slots), GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!slots)
		return NULL;

	for (i = 0; i < count; i++) {
		if (!fatal_signal_pending(current))
			slots[i].page = kh_page_alloc();
		if (!slots[i].page) {
			free_slots(slots, i);
			return NULL;
		}
		cond_resched();
	}
	return slots;
}

/* The opener pays, whoever maps the area first. */
static int area_populate(struct kh_area *area, unsigned long count)
{
	struct mem_cgroup *previous;
	int err;

	if (count > KVM_HELPER_VIEW_PAGES)
		return -EDQUOT;
	err = kh_quota_charge(area->quota, count);
	if (err)
		return err;

	previous = set_active_memcg(area->memcg);
	area->slots = alloc_slots(count);
	set_active_memcg(previous);
	if (!area->slots) {
		kh_quota_refund(area->quota, count);
		return -ENOMEM;
	}
	/* Pairs with the acquire in kh_area_size(). */
	smp_store_release(&area->nr_slots, count);
	return 0;
}

/*
 * The PTE goes in under the lock that a swap holds from zap to exchange.
 * Returning the page in vmf->page would let the old one be mapped after a swap.
 */
static vm_fault_t area_fault(struct vm_fault *vmf)
{
	struct kh_area *area = vmf->vma->vm_file->private_data;
	struct kh_slot *slot;
	struct kvm *kvm;
	u64 base_gfn;
	vm_fault_t ret;

	if (vmf->pgoff >= kh_area_size(area))
		return VM_FAULT_SIGBUS;
	slot = &area->slots[vmf->pgoff];
	kvm = kh_faulting_vm(vmf, &base_gfn);

	mutex_lock(&area->lock);
	if (kvm)
		kh_remember_vm(area, kvm, base_gfn);
	slot->host_mapped = true;
	ret = vmf_insert_page(vmf->vma, vmf->address, slot->page);
	mutex_unlock(&area->lock);
	return ret;
}

static const struct vm_operations_struct area_vm_ops = {
	.fault = area_fault,
};

static int area_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct kh_area *area = file->private_data;
	unsigned long count = vma_pages(vma);
	int err = 0;

	if (!(vma->vm_flags & VM_SHARED))
		return -EINVAL;

	if (mutex_lock_killable(&area->lock))
		return -EINTR;
	if (!area->nr_slots && !vma->vm_pgoff)
		err = area_populate(area, count);
	else if (vma->vm_pgoff > area->nr_slots || count > area->nr_slots - vma->vm_pgoff)
		err = -EINVAL;
	mutex_unlock(&area->lock);
	if (err)
		return err;

	/* Not VM_PFNMAP: there KVM does not retry a fault that races with a zap. */
	kh_vma_add_flags(vma, VM_MIXEDMAP | VM_DONTEXPAND | VM_DONTCOPY | VM_DONTDUMP);
	vma->vm_ops = &area_vm_ops;
	return 0;
}

static int area_get_info(struct kh_area *area, void __user *arg)
{
	struct kvm_helper_info info = {
		.version = KVM_HELPER_VERSION,
		.area_id = area->id,
		.slots	 = kh_area_size(area),
	};

	if (kh_in_place)
		info.flags |= KVM_HELPER_INFO_IN_PLACE;
	if (READ_ONCE(area->kvm))
		info.flags |= KVM_HELPER_INFO_VM_KNOWN;
	if (READ_ONCE(area->view))
		info.flags |= KVM_HELPER_INFO_ATTACHED;
	kh_quota_report(area->quota, &info);
	return copy_to_user(arg, &info, sizeof(info)) ? -EFAULT : 0;
}

static long area_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	switch (cmd) {
	case KVM_HELPER_GET_INFO:
		return area_get_info(file->private_data, (void __user *)arg);
	case KVM_HELPER_CREATE_VIEW:
		return arg ? -EINVAL : kh_view_create();
	default:
		return -ENOTTY;
	}
}

static int area_open(struct inode *device, struct file *file)
{
	struct kh_area *area;
	int err = -ENOMEM;

	if (!(file->f_mode & FMODE_READ) || !(file->f_mode & FMODE_WRITE))
		return -EINVAL;

	area = kzalloc(sizeof(*area), GFP_KERNEL_ACCOUNT);
	if (!area)
		return -ENOMEM;
	area->quota = kh_quota_get(current_euid());
	if (!area->quota)
		goto free_area;
	area->inode = kh_inode_new();
	if (IS_ERR(area->inode)) {
		err = PTR_ERR(area->inode);
		goto put_quota;
	}

	area->id = atomic64_inc_return(&last_area_id);
	area->file = file;
	area->memcg = get_mem_cgroup_from_mm(current->mm);
	mutex_init(&area->lock);
	file->f_mapping = area->inode->i_mapping;
	file->private_data = area;
	return 0;

put_quota:
	kh_quota_put(area->quota);
free_area:
	kfree(area);
	return err;
}

/* Mappings and views hold the file, so by now there are none. */
static int area_release(struct inode *device, struct file *file)
{
	struct kh_area *area = file->private_data;

	kh_forget_vm(area);
	free_slots(area->slots, area->nr_slots);
	kh_quota_refund(area->quota, area->nr_slots);
	kh_quota_put(area->quota);
	mem_cgroup_put(area->memcg);
	file->f_mapping = device->i_mapping;
	iput(area->inode);
	kfree(area);
	return 0;
}

const struct file_operations kh_area_fops = {
	.owner		= THIS_MODULE,
	.open		= area_open,
	.release	= area_release,
	.mmap		= area_mmap,
	.unlocked_ioctl	= area_ioctl,
	.compat_ioctl	= compat_ptr_ioctl,
};
