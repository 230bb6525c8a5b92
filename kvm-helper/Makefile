# SPDX-License-Identifier: GPL-2.0
KDIR ?= /lib/modules/$(shell uname -r)/build

.PHONY: modules modules_install clean check

# Without BTF, the build needs no pahole.
modules modules_install clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR) CONFIG_DEBUG_INFO_BTF_MODULES= $@

# Builds with every warning of the compiler and of sparse as an error.
check:
	$(MAKE) -C $(KDIR) M=$(CURDIR) CONFIG_DEBUG_INFO_BTF_MODULES= \
		KCFLAGS="-Werror $(KCFLAGS)" C=2 CF=-Wsparse-error modules
