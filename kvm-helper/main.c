// SPDX-License-Identifier: GPL-2.0
/* Loading and unloading. */
#include <linux/miscdevice.h>
#include <linux/module.h>

#include "helper.h"

bool kh_in_place;
module_param_named(in_place, kh_in_place, bool, 0444);
MODULE_PARM_DESC(in_place, "Rewrite KVM's page tables rather than drop them (default: off)");

static struct miscdevice device = {
	.minor	= MISC_DYNAMIC_MINOR,
	.name	= "kvm-helper",
	.fops	= &kh_area_fops,
	.mode	= 0600,
};

static int __init kh_init(void)
{
	int err;

	if (kh_in_place && !__is_defined(KH_HAVE_IN_PLACE)) {
		pr_err("kvm-helper: in_place needs x86-64 Linux 6.1 or 6.12 with KVM; load without it\n");
		return -EOPNOTSUPP;
	}

	err = kh_pages_init();
	if (err)
		return err;
	err = misc_register(&device);
	if (err)
		kh_pages_exit();
	return err;
}
module_init(kh_init);

static void __exit kh_exit(void)
{
	misc_deregister(&device);
	kh_pages_exit();
}
module_exit(kh_exit);

MODULE_DESCRIPTION("Swaps pages between KVM guests for vuswitch");
MODULE_LICENSE("GPL");
