/* From the reset vector to flat 32-bit mode. The ROM is the last 64 KiB below 4 GiB. */
	.section .start, "ax"
	.code16
real_mode:
	cli
	lgdtl %cs:(descriptor_table - real_mode)
	mov $0x11, %eax
	mov %eax, %cr0
	ljmpl $8, $protected_mode

	.code32
protected_mode:
	mov $16, %eax
	mov %eax, %ds
	mov %eax, %es
	mov %eax, %ss
	mov $0x8000, %esp
	cld
	call serve

	.balign 8
segments:
	.quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
descriptor_table:
	.word 23
	.long segments

	.section .reset, "ax"
	/* A near jump to offset 0. */
	.byte 0xe9
	.word 0x000d
	.fill 13, 1, 0

	.section .note.GNU-stack, "", @progbits
