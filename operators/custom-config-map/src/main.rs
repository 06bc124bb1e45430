//! The operator's program.

fn main() -> std::process::ExitCode {
    custom_config_map::operator().main()
}
