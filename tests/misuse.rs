//! Programs that must not compile.

#[test]
fn the_compiler_refuses_misuse() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
