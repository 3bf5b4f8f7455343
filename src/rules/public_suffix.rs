//! Questions to the Public Suffix List, which says under which names anyone can register a domain.
//!
//! The `psl` crate's list is 80,000 lines of inline code, and each module that calls it compiles a
//! copy. So only this one does.

/// The registered domain that `name` is or lies in, such as `shop.co.uk` for `www.shop.co.uk`.
#[inline(never)]
pub fn registered_domain(name: &str) -> Option<&str> {
    psl::domain_str(name)
}

/// Whether `name` itself is on the list, as `co.uk` and `github.io` are.
pub fn is_listed(name: &str) -> bool {
    section_of(name).is_some()
}

/// Whether `name` is on the list as a registry's suffix, such as `co.uk`, and not as a company's.
pub fn is_icann(name: &str) -> bool {
    section_of(name) == Some(psl::Type::Icann)
}

#[inline(never)]
fn section_of(name: &str) -> Option<psl::Type> {
    let suffix = psl::suffix(name.as_bytes())?;
    suffix.typ().filter(|_| suffix == name)
}
