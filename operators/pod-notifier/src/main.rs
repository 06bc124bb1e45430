//! The pod-notifier operator.

fn main() -> std::process::ExitCode {
    pod_notifier::operator().main()
}
