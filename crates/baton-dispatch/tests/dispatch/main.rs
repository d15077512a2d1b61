//! The dispatcher, driven as a router drives it, against pretend workers that compute nothing.

mod adapters;
mod admission;
mod chaos;
mod encoders;
mod fleet;
mod groups;
mod hand_off;
mod index;
mod moves;
mod order;
mod placement;
mod revisions;
mod roles;
mod state;
mod tiers;
