//! Gives the library liburma's name, so that once it is loaded, it is what asking for liburma gets.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,liburma.so.0");
}
