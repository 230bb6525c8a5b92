// SPDX-License-Identifier: GPL-2.0
/* How many pages each user has in areas. */
#include <linux/module.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#include "helper.h"

static unsigned int quota_mib = 256;
module_param(quota_mib, uint, 0644);
MODULE_PARM_DESC(quota_mib, "MiB that one user may have in areas (default: 256)");

struct kh_quota {
	struct list_head link;
	kuid_t uid;
	unsigned long areas;
	unsigned long pages;
};

static LIST_HEAD(quotas);
static DEFINE_MUTEX(quotas_lock);

static unsigned long quota_limit(void)
{
	return (unsigned long)READ_ONCE(quota_mib) * (SZ_1M / PAGE_SIZE);
}

struct kh_quota *kh_quota_get(kuid_t uid)
{
	struct kh_quota *quota, *spare = kzalloc(sizeof(*spare), GFP_KERNEL);

	if (!spare)
		return NULL;

	mutex_lock(&quotas_lock);
	list_for_each_entry(quota, &quotas, link)
		if (uid_eq(quota->uid, uid))
			goto found;
	quota = spare;
	spare = NULL;
	quota->uid = uid;
	list_add(&quota->link, &quotas);
found:
	quota->areas++;
	mutex_unlock(&quotas_lock);
	kfree(spare);
	return quota;
}

void kh_quota_put(struct kh_quota *quota)
{
	mutex_lock(&quotas_lock);
	if (!--quota->areas) {
		WARN_ON_ONCE(quota->pages);
		list_del(&quota->link);
		kfree(quota);
	}
	mutex_unlock(&quotas_lock);
}

int kh_quota_charge(struct kh_quota *quota, unsigned long pages)
{
	int err = 0;

	mutex_lock(&quotas_lock);
	if (quota->pages + pages > quota_limit())
		err = -EDQUOT;
	else
		quota->pages += pages;
	mutex_unlock(&quotas_lock);
	return err;
}

void kh_quota_refund(struct kh_quota *quota, unsigned long pages)
{
	mutex_lock(&quotas_lock);
	quota->pages -= pages;
	mutex_unlock(&quotas_lock);
}

void kh_quota_report(struct kh_quota *quota, struct kvm_helper_info *info)
{
	info->quota_pages = quota_limit();
	mutex_lock(&quotas_lock);
	info->quota_used = quota->pages;
	mutex_unlock(&quotas_lock);
}
