//! The postgres-writer operator.

fn main() -> std::process::ExitCode {
    postgres_writer::operator().main()
}
