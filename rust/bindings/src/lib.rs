//! The `blocksparse._native` extension: converts arguments, calls the core crates and maps their errors.

mod attention;
mod capsule;
mod linear;
mod linear_attention;
mod patterns;
mod reserve;
mod runtime;
mod scan;
mod scan_devices;
mod signals;

use pyo3::prelude::*;

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

#[pymodule]
fn _native(root: &Bound<'_, PyModule>) -> PyResult<()> {
    let parts: [(&str, Register); 7] = [
        ("attention", attention::register),
        ("linear", linear::register),
        ("linear_attention", linear_attention::register),
        ("patterns", patterns::register),
        ("runtime", runtime::register),
        ("scan", scan::register),
        ("scan_devices", scan_devices::register),
    ];
    let loaded = root.py().import("sys")?.getattr("modules")?;
    for (name, register) in parts {
        let path = format!("blocksparse._native.{name}");
        let part = PyModule::new(root.py(), &path)?;
        register(&part)?;
        root.add(name, &part)?;
        // An extension is not a package, so its parts can only be imported once they are listed here.
        loaded.set_item(path, part)?;
    }
    Ok(())
}
