//! Tests of `baton-sampling`, through its public interface.

#[cfg(test)]
mod calls;
#[cfg(test)]
mod draws;
#[cfg(test)]
mod endings;
#[cfg(test)]
mod golden;
#[cfg(test)]
mod grammars;
#[cfg(test)]
mod limits;
mod penalties;
mod processors;
#[cfg(test)]
mod reasoning;
#[cfg(test)]
mod replay;
#[cfg(test)]
mod restrictions;
#[cfg(test)]
mod scoring;
#[cfg(test)]
mod strict;
#[cfg(test)]
mod support;
