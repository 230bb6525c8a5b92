/*
 * Keeps an empty VM, in the background, until it is killed.
 *
 * Linux patches its scheduler when the first VM comes and when the last goes.
 * If another processor runs that code meanwhile, QEMU 7.2's emulator can keep
 * the patch's breakpoint in its translation, and the machine hangs on it.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <sys/ioctl.h>
#include <unistd.h>

int main(void)
{
	int kvm = open("/dev/kvm", O_RDWR);

	if (kvm < 0 || ioctl(kvm, KVM_CREATE_VM, 0) < 0 || daemon(0, 0))
		err(1, "cannot keep a VM");
	return pause();
}
