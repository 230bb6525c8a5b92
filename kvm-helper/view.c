// SPDX-License-Identifier: GPL-2.0
/*
 * Views: the pages of attached areas, mapped by identity.
 *
 * An area is in one view at most, and swaps stay within a view. So a swap never
 * changes what a view shows, and only the view's holder can move or remove a
 * page in it.
 */
#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/xarray.h>

#include "helper.h"

struct kh_view {
	struct inode *inode;	/* owns file->f_mapping */
	struct mutex lock;	/* guards the two below */
	struct xarray pages;	/* by identity */
	struct list_head areas;	/* each holds a reference to its file */
};

/* Removes the pages in the area's first @count slots. Needs both locks. */
static void hide_pages(struct kh_view *view, struct kh_area *area, u32 count)
{
	u32 i, run;

	for (i = 0; i < count; i++)
		xa_erase(&view->pages, area->slots[i].identity);

	for (i = 0; i < count; i += run) {
		u32 first = area->slots[i].identity;

		run = 1;
		while (i + run < count && area->slots[i + run].identity == first + run)
			run++;
		kh_unmap(view->inode, first, run);
		cond_resched();
	}
}

/* Gives each of the area's pages an identity. Needs both locks. */
static int show_pages(struct kh_view *view, struct kh_area *area, u32 *identities)
{
	u32 i;

	for (i = 0; i < area->nr_slots; i++) {
		struct kh_slot *slot = &area->slots[i];
		int err = xa_alloc(&view->pages, &slot->identity, slot->page,
				   XA_LIMIT(0, KVM_HELPER_VIEW_PAGES - 1),
				   GFP_KERNEL_ACCOUNT);

		if (err) {
			hide_pages(view, area, i);
			return err == -EBUSY ? -ENOSPC : err;
		}
		identities[i] = slot->identity;
		cond_resched();
	}
	return 0;
}

static int attach(struct kh_view *view, struct kh_area *area, u32 *identities)
{
	int err;

	if (mutex_lock_killable(&area->lock))
		return -EINTR;
	if (area->view) {
		err = area->view == view ? -EEXIST : -EBUSY;
		goto unlock;
	}

	mutex_lock(&view->lock);
	err = show_pages(view, area, identities);
	if (!err) {
		get_file(area->file);
		list_add(&area->view_link, &view->areas);
		WRITE_ONCE(area->view, view);
	}
	mutex_unlock(&view->lock);
unlock:
	mutex_unlock(&area->lock);
	return err;
}

static int detach(struct kh_view *view, struct kh_area *area)
{
	mutex_lock(&area->lock);
	if (area->view != view) {
		mutex_unlock(&area->lock);
		return -EPERM;
	}

	mutex_lock(&view->lock);
	hide_pages(view, area, area->nr_slots);
	list_del(&area->view_link);
	WRITE_ONCE(area->view, NULL);
	mutex_unlock(&view->lock);
	mutex_unlock(&area->lock);
	kh_area_put(area);
	return 0;
}

static int attach_and_report(struct kh_view *view, struct kh_area *area,
			     const struct kvm_helper_attach *request)
{
	u32 *identities, count = kh_area_size(area);
	int err;

	if (!count)
		return -ENODATA;
	if (request->slots != count)
		return -EINVAL;
	identities = kvmalloc_array(count, sizeof(*identities), GFP_KERNEL_ACCOUNT);
	if (!identities)
		return -ENOMEM;

	err = attach(view, area, identities);
	if (!err && copy_to_user(u64_to_user_ptr(request->identities), identities,
				 array_size(count, sizeof(*identities)))) {
		detach(view, area);
		err = -EFAULT;
	}
	kvfree(identities);
	return err;
}

static int view_attach(struct kh_view *view, const void __user *arg)
{
	struct kvm_helper_attach request;
	struct kh_area *area;
	int err;

	if (copy_from_user(&request, arg, sizeof(request)))
		return -EFAULT;
	area = kh_area_get(request.area_fd);
	if (IS_ERR(area))
		return PTR_ERR(area);
	err = attach_and_report(view, area, &request);
	kh_area_put(area);
	return err;
}

static int view_detach(struct kh_view *view, const void __user *arg)
{
	struct kvm_helper_detach request;
	struct kh_area *area;
	int err;

	if (copy_from_user(&request, arg, sizeof(request)))
		return -EFAULT;
	if (request.reserved)
		return -EINVAL;
	area = kh_area_get(request.area_fd);
	if (IS_ERR(area))
		return PTR_ERR(area);
	err = detach(view, area);
	kh_area_put(area);
	return err;
}

static long view_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct kh_view *view = file->private_data;

	switch (cmd) {
	case KVM_HELPER_ATTACH:
		return view_attach(view, (const void __user *)arg);
	case KVM_HELPER_DETACH:
		return view_detach(view, (const void __user *)arg);
	case KVM_HELPER_SWAP:
		return kh_swap(view, (const void __user *)arg);
	default:
		return -ENOTTY;
	}
}

static vm_fault_t view_fault(struct vm_fault *vmf)
{
	struct kh_view *view = vmf->vma->vm_file->private_data;
	vm_fault_t ret = VM_FAULT_SIGBUS;
	struct page *page;

	mutex_lock(&view->lock);
	page = xa_load(&view->pages, vmf->pgoff);
	if (page)
		ret = vmf_insert_pfn(vmf->vma, vmf->address, page_to_pfn(page));
	mutex_unlock(&view->lock);
	return ret;
}

static const struct vm_operations_struct view_vm_ops = {
	.fault = view_fault,
};

static int view_mmap(struct file *file, struct vm_area_struct *vma)
{
	if (!(vma->vm_flags & VM_SHARED) || vma->vm_pgoff > KVM_HELPER_VIEW_PAGES ||
	    vma_pages(vma) > KVM_HELPER_VIEW_PAGES - vma->vm_pgoff)
		return -EINVAL;

	/* These PTEs hold no reference, so a swap can tell a pin by the count. */
	kh_vma_add_flags(vma, VM_PFNMAP | VM_IO | VM_DONTEXPAND | VM_DONTCOPY | VM_DONTDUMP);
	vma->vm_ops = &view_vm_ops;
	return 0;
}

static void view_free(struct kh_view *view)
{
	struct kh_area *area, *next;

	list_for_each_entry_safe(area, next, &view->areas, view_link)
		detach(view, area);
	xa_destroy(&view->pages);
	iput(view->inode);
	kfree(view);
}

static int view_release(struct inode *inode, struct file *file)
{
	file->f_mapping = inode->i_mapping;
	view_free(file->private_data);
	return 0;
}

static const struct file_operations view_fops = {
	.owner		= THIS_MODULE,
	.release	= view_release,
	.mmap		= view_mmap,
	.unlocked_ioctl	= view_ioctl,
	.compat_ioctl	= compat_ptr_ioctl,
};

static struct file *view_file_new(void)
{
	struct kh_view *view = kzalloc(sizeof(*view), GFP_KERNEL_ACCOUNT);
	struct inode *inode;
	struct file *file;

	if (!view)
		return ERR_PTR(-ENOMEM);
	inode = kh_inode_new();
	if (IS_ERR(inode)) {
		kfree(view);
		return ERR_CAST(inode);
	}
	view->inode = inode;
	mutex_init(&view->lock);
	xa_init_flags(&view->pages, XA_FLAGS_ALLOC | XA_FLAGS_ACCOUNT);
	INIT_LIST_HEAD(&view->areas);

	file = anon_inode_getfile("kvm-helper-view", &view_fops, view, O_RDWR);
	if (IS_ERR(file))
		view_free(view);
	else
		file->f_mapping = inode->i_mapping;
	return file;
}

int kh_view_create(void)
{
	int fd = get_unused_fd_flags(O_CLOEXEC);
	struct file *file;

	if (fd < 0)
		return fd;
	file = view_file_new();
	if (IS_ERR(file)) {
		put_unused_fd(fd);
		return PTR_ERR(file);
	}
	fd_install(fd, file);
	return fd;
}
