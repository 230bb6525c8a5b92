/* The guest's code and its VMM. It runs in flat 32-bit mode, without paging. */
#include <stddef.h>

#include "guest.h"

_Static_assert(offsetof(struct mailbox, addresses) == 20 && offsetof(struct mailbox, tags) == 276, "see below");

/* %esi is the mailbox. The pages are read and written during odd epochs too, to race with the swap. */
extern const char guest_code[], guest_code_end[];
__asm__(".pushsection .rodata\n"
	".code32\n"
	"guest_code:\n"
	"1:	mov (%esi), %edx\n"
	"	xor %edi, %edi\n"
	"	xor %ecx, %ecx\n"
	"2:	mov 20(%esi,%ecx,4), %ebx\n"
	"	mov (%ebx), %eax\n"
	"	mov %edx, 4(%ebx)\n"
	"	cmp 276(%esi,%ecx,4), %eax\n"
	"	je 3f\n"
	"	inc %edi\n"
	"3:	inc %ecx\n"
	"	cmp 4(%esi), %ecx\n"
	"	jb 2b\n"
	"	test $1, %edx\n"
	"	jnz 1b\n"
	"	cmp (%esi), %edx\n"
	"	jne 1b\n"
	"	add %edi, 12(%esi)\n"
	"	mov %edx, 16(%esi)\n"
	"	cmpl $0, 8(%esi)\n"
	"	je 1b\n"
	"	hlt\n"
	"	jmp 1b\n"
	"guest_code_end:\n"
	".code64\n"
	".popsection\n");

void guest_set_memslot(struct guest *guest, uint32_t id, uint64_t address, void *memory, size_t pages, uint32_t flags)
{
	struct kvm_userspace_memory_region region = { id, flags, address, pages * PAGE, (uintptr_t)memory };

	CHECK_EQ(ioctl(guest->vm, KVM_SET_USER_MEMORY_REGION, &region), 0);
}

static void enter_protected_mode(int vcpu)
{
	struct kvm_segment flat = { .limit = ~0u, .selector = 16, .type = 3, .present = 1, .db = 1, .s = 1, .g = 1 };
	struct kvm_sregs sregs;

	CHECK_EQ(ioctl(vcpu, KVM_GET_SREGS, &sregs), 0);
	sregs.cs = sregs.ds = sregs.es = sregs.ss = flat;
	sregs.cs.selector = 8;
	sregs.cs.type = 11;
	sregs.cr0 |= 1;
	CHECK_EQ(ioctl(vcpu, KVM_SET_SREGS, &sregs), 0);
	CHECK_EQ(ioctl(vcpu, KVM_SET_REGS, &(struct kvm_regs){ .rflags = 2, .rsi = PAGE }), 0);
}

void guest_open(struct guest *guest, struct rig *rig, int side)
{
	int kvm = open("/dev/kvm", O_RDWR);
	char *ram = map_shared(-1, 2);

	CHECK(kvm >= 0);
	*guest = (struct guest){ .rig = rig, .side = side, .mailbox = (void *)(ram + PAGE) };
	memcpy(ram, guest_code, guest_code_end - guest_code);
	guest->mailbox->halt = 1;

	guest->vm = ioctl(kvm, KVM_CREATE_VM, 0);
	guest_set_memslot(guest, RAM_MEMSLOT, 0, ram, 2, 0);
	guest_set_memslot(guest, AREA_MEMSLOT, AREA_ADDRESS, rig->areas[side].memory, SLOTS, 0);
	guest->vcpu = ioctl(guest->vm, KVM_CREATE_VCPU, 0);
	guest->run = map_shared(guest->vcpu, 1);
	guest->vm_stats = ioctl(guest->vm, KVM_GET_STATS_FD, 0);
	guest->vcpu_stats = ioctl(guest->vcpu, KVM_GET_STATS_FD, 0);
	enter_protected_mode(guest->vcpu);
	close(kvm);
}

void guest_watch(struct guest *guest, uint32_t count, const uint32_t *slots)
{
	guest->mailbox->count = count;
	for (uint32_t i = 0; i < count; i++)
		guest->mailbox->addresses[i] = AREA_ADDRESS + slots[i] * PAGE;
	guest_expect_present_tags(guest);
}

void guest_expect_present_tags(struct guest *guest)
{
	volatile struct mailbox *mailbox = guest->mailbox;

	for (uint32_t i = 0; i < mailbox->count; i++)
		mailbox->tags[i] = *in_view(guest->rig, guest->side, mailbox->addresses[i] / PAGE % SLOTS);
}

/* Runs until the guest halts. */
void guest_run(struct guest *guest)
{
	while (ioctl(guest->vcpu, KVM_RUN, 0))
		CHECK_EQ(errno, EINTR);
	CHECK_EQ(guest->run->exit_reason, KVM_EXIT_HLT);
}

uint64_t kvm_statistic(int stats_fd, const char *name)
{
	struct kvm_stats_header header;
	struct kvm_stats_desc *entry;
	uint64_t value;
	size_t size;

	CHECK_EQ(pread(stats_fd, &header, sizeof(header), 0), sizeof(header));
	size = sizeof(*entry) + header.name_size;
	entry = alloca(size);
	for (uint32_t i = 0;; i++) {
		CHECK(i < header.num_desc);
		CHECK_EQ(pread(stats_fd, entry, size, header.desc_offset + i * size), size);
		if (!strcmp(entry->name, name))
			break;
	}
	CHECK_EQ(pread(stats_fd, &value, sizeof(value), header.data_offset + entry->offset), sizeof(value));
	return value;
}
