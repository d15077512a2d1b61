//! Tests of `baton-media`, through its public interface.

#[cfg(test)]
mod files;
#[cfg(test)]
mod models;
#[cfg(test)]
mod support;
