/* A panic aborts, so nothing ever unwinds. These tables would be a tenth of the binary.
   The C runtime's code refers to its own first and last entry, so those stay. */
SECTIONS {
  /DISCARD/ : { *(EXCLUDE_FILE(*crtbegin*.o *crtend*.o) .eh_frame) *(.gcc_except_table .gcc_except_table.*) }

  /* The kernel maps code 64 KiB at a time, so what a running proxy never calls costs it no memory
     only if it stands together. Each data plane stands at one end of that. The patterns are parts of
     mangled paths, and also match generic code by its types. */
  .text.shared : {
    /* Small generic functions are merged with their equals, so their names say nothing of who calls them. */
    *(.text.*7raw_vec* .text.*13drop_in_place* .text.*4cell* .text.*5alloc5boxed* .text.*4core3ops4drop*)
    *(.text.*5btree4node*slice_* .text.*5btree8navigate* .text.*5alloc3vec*4push* .text.*4core3cmp* .text.*4core5clone*)
    *(.text.*3Vec*16into_boxed_slice* .text.*3Vec*7reserve* .text.*9drop_slow* .text.*5btree4node13move_to_slice*)
    *(.text.*5btree*17from_new_internal* .text.*5btree*21deallocate_and_ascend* .text.*5btree3map*4Iter*4next*)
    *(.text.*5btree4node*6Handle*6native5rules*Chain* .text.*6Filter*8PortPlan6chosen*4next*)
    /* A name that ends in a crate is of generic code that this crate was only the first to use. */
    *(.text.*5gimli .text.*9addr2line .text.*14rustc_demangle)
    *(.text.*9netfilter* .text.*6native*6System3new* .text.*6native*9is_hooked* .text.*6native*12disturbances*)
    *(.text.*6native*13has_nf_tables*)
  }
  .text.native : { *(.text.*9dataplane6native*) }
  .text.cold : {
    *(.text.*6rustls*5tls12*)
    *(.text.*6doctor* .text.*3cli7explain* .text.*3cli5probe* .text.*3cli6render* .text.*3cli7cleanup*)
    *(.text.*3cli10inspection* .text.*3cli9situation* .text.*3cli8terminal* .text.*12command_once*)
    *(.text.*5gimli* .text.*9addr2line* .text.*14rustc_demangle* .text.*12backtrace_rs* .text.*9libunwind*)
    /* This sort is for more than twenty items, and few Services have as many endpoints. */
    *(.text.*5slice4sort6stable*)
    *(.text.*4host7kconfig* .text.*3api4file* .text.*6status6socket*ask* .text.*4core3fmt5float* .text.*7flt2dec*)
    *(.text.*3api7objects*11Deserialize* .text.*11Deserialize*3api7objects* .text.*8snapshot*8load_for*)
  }
  .text.iptables : {
    *(.text.*8iptables*7planner* .text.*8iptables*4tree* .text.*8iptables*7service* .text.*8iptables*7ruleset*)
    *(.text.*8iptables*4edit* .text.*8iptables*9reconcile* .text.*8iptables*7balance* .text.*8iptables*8skeleton*)
    *(.text.*8iptables*5trial* .text.*8iptables*4rule4* .text.*8iptables5rules5chain* .text.*8iptables*5plane*)
    *(.text.*8iptables*8refusals* .text.*8iptables*9unsettled* .text.*8iptables*5probe* .text.*8iptables*4tool*)
    *(.text.*8iptables*7toolbox* .text.*8iptables*9complaint* .text.*4host7process3Job*)
  }
} INSERT AFTER .text;
