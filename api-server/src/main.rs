//! The program's code is in the library, because Cargo starts to compile a library before its dependencies are finished.

fn main() -> std::process::ExitCode {
    aenv_server::main()
}
