//! A simulated CUDA and HIP driver, for testing without a GPU. It exists on Linux only.
//!
//! The shared library exports the vendors' ABI, and unchanged programs load it under the vendors'
//! file names. The Rust library lays out those names for a command: see [`Setup`].
//!
//! - `abi` holds the exports, written from the vendors' headers. They are thin skins over `model`.
//! - `model` holds contexts, memory, streams and their threads, behind one lock.
//! - `code` compiles and loads kernels, and runs their native twins.
//! - A breach of the rules ends the process, as a caller could ignore a return code.

#![cfg(target_os = "linux")]

#[macro_use]
mod rules;

pub mod abi;
mod bytes;
mod code;
mod model;
mod settings;
mod setup;
mod vendor;

pub use rules::BREACH;
pub use setup::{Installed, Setup};

/// Compiles and runs the programs of the manual on kernels, which no published crate can include.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/kernels.md")]
struct Kernels;
