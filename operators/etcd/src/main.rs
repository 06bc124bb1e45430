//! The etcd operator, and its agent.

fn main() -> std::process::ExitCode {
    etcd_operator::main()
}
