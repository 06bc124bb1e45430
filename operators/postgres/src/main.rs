//! The PostgreSQL operator, and its agent.

fn main() -> std::process::ExitCode {
    postgres_operator::main()
}
