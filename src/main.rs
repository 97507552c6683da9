fn main() -> std::process::ExitCode {
    edge_kube_proxy::cli::main()
}
