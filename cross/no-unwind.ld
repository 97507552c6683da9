/* A panic aborts, so nothing ever unwinds. These tables would be a tenth of the binary. */
SECTIONS { /DISCARD/ : { *(.eh_frame .gcc_except_table .gcc_except_table.*) } } INSERT AFTER .text;
