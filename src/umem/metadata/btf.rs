//! Comparing a metadata struct with the one that a BPF object was compiled with.

use libbpf_rs::HasSize;
use libbpf_rs::btf::types::{Array, Enum, Enum64, Int, IntEncoding, MemberAttr, Struct};
use libbpf_rs::btf::{Btf, BtfKind, BtfType};

use super::custom::sealed::IntegerShape;
use super::custom::{Field, Metadata};
use super::format::RxFormat;
use crate::error::{Error, Result};

const OPERATION: &str = "check the RX metadata's layout";
/// Ends the walk through a damaged object, whose types may form a circle.
const MAX_NESTING: usize = 32;

/// Compares `T` with the struct of its [name](Metadata::NAME) in `object`, the contents of a
/// compiled BPF file. Call it if you load the program yourself. It needs no privileges.
///
/// The sizes must agree, and each field's name, offset, width, length and sign.
///
/// ```no_run
/// xskit::rx_metadata! {
///     struct Verdict = "verdict" { tenant: u32 }
/// }
///
/// let object = std::fs::read("steer.bpf.o").map_err(xskit::Error::other)?;
/// xskit::metadata::check::<Verdict>(&object)?;
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// # Errors
///
/// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput), naming the first difference, or if
/// the object cannot be read or does not describe the struct.
pub fn check<T: Metadata>(object: &[u8]) -> Result<()> {
    RxFormat::of::<T>().check(object)
}

impl RxFormat {
    pub(crate) fn check(&self, object: &[u8]) -> Result<()> {
        let invalid = |reason: String, remedy: &str| Error::invalid(OPERATION, reason, remedy);
        // libelf reads the object in place and needs it aligned, which bytes from `include_bytes!`
        // need not be. A heap copy is.
        let object = object.to_vec();
        let btf = Btf::from_raw("metadata", &object)
            .map_err(|error| {
                let reason = format!("libbpf cannot read the object: {error:#}");
                invalid(reason, "pass the bytes of a file from `clang -target bpf -g -c`")
            })?
            .ok_or_else(|| invalid("the object has no BTF".into(), "compile it with `-g`"))?;
        let in_c = find_struct(&btf, self.name).ok_or_else(|| {
            let reason = format!("the object's BTF has no `struct {}`", self.name);
            invalid(reason, "name it to `XSKIT_METADATA` in the program, which keeps it there")
        })?;
        self.compare(&btf, &in_c).map_err(|difference| {
            let reason = format!("in `struct {}`, {difference}", self.name);
            invalid(reason, "make the Rust and C declarations agree, and rebuild both")
        })
    }

    /// The error describes the first difference.
    fn compare(&self, btf: &Btf<'_>, in_c: &Struct<'_>) -> Result<(), String> {
        // `stringify!` keeps the prefix of a raw identifier.
        let name_of = |field: &Field| field.name.trim_start_matches("r#");
        for member in in_c.iter() {
            let name = member.name.and_then(|name| name.to_str()).unwrap_or("(unnamed)");
            let in_rust = self.fields.iter().find(|field| name_of(field) == name);
            let in_rust = in_rust.ok_or_else(|| format!("`{name}` is missing in Rust"))?;
            let MemberAttr::Normal { offset: bits } = member.attr else {
                return Err(format!("`{name}` is a bit-field, which Rust cannot mirror"));
            };
            let shape = btf.type_by_id(member.ty).and_then(|ty| shape_of(btf, ty, in_rust.shape));
            let shape =
                shape.ok_or_else(|| format!("`{name}` is not an integer or an array of them"))?;
            if shape != in_rust.shape {
                let c = describe(shape);
                let rust = describe(in_rust.shape);
                return Err(format!("`{name}` is {c} in the program and {rust} in Rust"));
            }
            if bits as usize != in_rust.offset.saturating_mul(8) {
                let c = bits / 8;
                let rust = in_rust.offset;
                return Err(format!("`{name}` is at byte {c} in the program and {rust} in Rust"));
            }
        }
        let is_in_c = |name: &str| in_c.iter().any(|member| member.name.is_some_and(|c| c == name));
        if let Some(name) = self.fields.iter().map(name_of).find(|name| !is_in_c(name)) {
            return Err(format!("`{name}` is missing in the program"));
        }
        if in_c.size() != self.size {
            let c = in_c.size();
            let rust = self.size;
            return Err(format!("there are {c} bytes in the program and {rust} in Rust"));
        }
        Ok(())
    }
}

/// The struct whose tag or typedef is `name`.
fn find_struct<'a>(btf: &'a Btf<'_>, name: &str) -> Option<Struct<'a>> {
    for ty in btf.type_by_kind::<BtfType<'_>>() {
        if ty.name().is_some_and(|own| own == name)
            && let Some(ty) = strip_aliases(ty)
            && let Ok(found) = Struct::try_from(ty)
        {
            return Some(found);
        }
    }
    None
}

/// The type under any typedefs and qualifiers.
fn strip_aliases(ty: BtfType<'_>) -> Option<BtfType<'_>> {
    std::iter::successors(Some(ty), BtfType::next_type)
        .take(MAX_NESTING)
        .find(|ty| !ty.is_mod() && ty.kind() != BtfKind::Typedef)
}

/// Flattens nested arrays of integers; `None` for any other type. An enum takes its sign from
/// `in_rust`, since only newer compilers record one in BTF.
fn shape_of<'a>(
    btf: &'a Btf<'_>,
    mut ty: BtfType<'a>,
    in_rust: IntegerShape,
) -> Option<IntegerShape> {
    let mut count = 1_usize;
    for _ in 0..MAX_NESTING {
        ty = strip_aliases(ty)?;
        if let Ok(array) = Array::try_from(ty) {
            count = count.checked_mul(array.capacity())?;
            ty = btf.type_by_id(array.ty())?;
        } else if let Ok(int) = Int::try_from(ty) {
            let signed = matches!(int.encoding, IntEncoding::Signed);
            return Some(IntegerShape { width: usize::from(int.bits / 8), count, signed });
        } else {
            let width = match Enum::try_from(ty) {
                Ok(narrow) => narrow.size(),
                Err(_) => Enum64::try_from(ty).ok()?.size(),
            };
            return Some(IntegerShape { width, count, signed: in_rust.signed });
        }
    }
    None
}

fn describe(IntegerShape { width, count, signed }: IntegerShape) -> String {
    let int = format!("{}{}", if signed { 'i' } else { 'u' }, width.saturating_mul(8));
    if count == 1 { int } else { format!("[{int}; {count}]") }
}
