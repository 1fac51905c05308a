//! Compiles `src/libtorch.cpp` against the libtorch that tch links to.

fn main() {
    println!("cargo:rerun-if-changed=src/libtorch.cpp");
    // torch-sys does not set this variable under `tch/doc-only`, which links nothing.
    let Ok(libraries) = std::env::var("DEP_TCH_LIBTORCH_LIB") else { return };
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .warnings(false)
        .include(format!("{libraries}/../include"))
        .file("src/libtorch.cpp")
        .compile("arc_libtorch");
}
