/* A panic aborts, so nothing ever unwinds. These tables would be a tenth of the binary.
   The C runtime's code refers to its own first and last entry, so those stay. */
SECTIONS {
  /DISCARD/ : { *(EXCLUDE_FILE(*crtbegin*.o *crtend*.o) .eh_frame) *(.gcc_except_table .gcc_except_table.*) }
} INSERT AFTER .text;
