SECTIONS {
	. = 0xffff0000;
	.text : { *(.start) *(.text*) *(.rodata*) . = 0xfff0; *(.reset) }
	/DISCARD/ : { *(*) }
}
