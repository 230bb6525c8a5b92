// SPDX-License-Identifier: GPL-2.0
/* The pages of areas, and the address spaces that let us unmap them. */
#include <linux/fs_context.h>
#include <linux/mount.h>
#include <linux/pagemap.h>
#include <linux/pseudo_fs.h>

#include "helper.h"

#define KH_FS_MAGIC 0x6b766d68

static struct vfsmount *mount;

/*
 * Every page's ->mapping points into this inode. Fast GUP refuses a page with
 * no mapping, which would cost a guest two faults for a read and a write.
 */
static struct inode *page_owner;

static const struct address_space_operations kh_aops = {
	.dirty_folio = noop_dirty_folio,
};

static int kh_init_fs_context(struct fs_context *fc)
{
	return init_pseudo(fc, KH_FS_MAGIC) ? 0 : -ENOMEM;
}

/* No owner: our own mount would keep the module from unloading. */
static struct file_system_type kh_fs_type = {
	.name		 = "kvm-helper",
	.init_fs_context = kh_init_fs_context,
	.kill_sb	 = kill_anon_super,
};

/* All opens of a device share an inode, but each needs its own list of VMAs. */
struct inode *kh_inode_new(void)
{
	struct inode *inode = alloc_anon_inode(mount->mnt_sb);

	if (!IS_ERR(inode))
		inode->i_mapping->a_ops = &kh_aops;
	return inode;
}

/* Drops host PTEs and, through MMU notifiers, KVM's leaves with or without one. */
void kh_unmap(struct inode *inode, pgoff_t first, pgoff_t count)
{
	unmap_mapping_range(inode->i_mapping, (loff_t)first << PAGE_SHIFT,
			    (loff_t)count << PAGE_SHIFT, 1);
}

struct page *kh_page_alloc(void)
{
	struct page *page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO |
				       __GFP_RETRY_MAYFAIL | __GFP_NOWARN);

	if (page)
		page->mapping = page_owner->i_mapping;
	return page;
}

/* A page that is still pinned is freed by whoever lets go of it last. */
void kh_page_free(struct page *page)
{
	lock_page(page);
	page->mapping = NULL;
	unlock_page(page);
	put_page(page);
}

int kh_pages_init(void)
{
	mount = kern_mount(&kh_fs_type);
	if (IS_ERR(mount))
		return PTR_ERR(mount);
	page_owner = kh_inode_new();
	if (IS_ERR(page_owner))
		kern_unmount(mount);
	return PTR_ERR_OR_ZERO(page_owner);
}

void kh_pages_exit(void)
{
	iput(page_owner);
	kern_unmount(mount);
	/* The superblock is freed after a grace period. */
	rcu_barrier();
}
