//! Links the library so that it reaches its own exports directly. Tests hide an export by changing its name in
//! a copy of the file, and a reference by name would then keep that copy from loading.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
