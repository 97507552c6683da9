#[cfg(all(feature = "no-unwind", target_pointer_width = "64"))]
mod no_unwind;

#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    edge_kube_proxy::cli::main()
}
