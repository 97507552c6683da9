/* A panic aborts, so nothing ever unwinds. These tables would be a tenth of the binary.
   The C runtime's code refers to its own first and last entry, so those stay. */
SECTIONS {
  /DISCARD/ : { *(EXCLUDE_FILE(*crtbegin*.o *crtend*.o) .eh_frame) *(.gcc_except_table .gcc_except_table.*) }

  /* The kernel maps code 64 KiB at a time, so what a running proxy never calls costs it no memory
     only if it stands apart. These match parts of mangled paths, also in the types of generic code. */
  .text.backtrace : { *(.text.*5gimli* .text.*9addr2line* .text.*14rustc_demangle* .text.*12backtrace_rs*) }
  .text.commands : {
    *(.text.*6doctor* .text.*3cli7explain* .text.*3cli5probe* .text.*3cli6render* .text.*3cli7cleanup*)
    *(.text.*3cli10inspection* .text.*3cli9situation* .text.*3cli8terminal* .text.*12command_once*)
  }
  .text.shared : { *(.text.*9netfilter* .text.*7listing* .text.*8spelling* .text.*6legacy* .text.*11fingerprint*) }
  .text.native : { *(.text.*6native*) }
  .text.iptables : { *(.text.*8iptables* .text.*5tokio7process* .text.*4host7process*) }
} INSERT AFTER .text;
