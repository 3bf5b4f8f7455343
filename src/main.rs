fn main() -> std::process::ExitCode {
    courtesy::main()
}
