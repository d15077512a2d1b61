//! Collects the flags of a section that were given on the command line.

use std::marker::PhantomData;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use figment::value::{Dict, Value};

use super::Section;

/// The flags of section `S` that were given, by key.
///
/// Parsing straight into `S` would fill in the defaults, which would then hide the variables and the file. Values stay
/// text here, so that all three sources accept the same spellings and give the same errors.
pub(crate) struct Flags<S> {
    pub(super) given: Dict,
    section: PhantomData<S>,
}

impl<S: Section> Args for Flags<S> {
    fn augment_args(mut command: Command) -> Command {
        for flag in S::flags() {
            // `baton serve` has the router's and the worker's flags, and lists a flag that they share once.
            let is_listed = command.get_arguments().any(|listed| listed.get_long() == flag.get_long());
            if !is_listed {
                command = command.arg(flag.value_parser(value_parser!(String)));
            }
        }
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<S: Section> FromArgMatches for Flags<S> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self { given: Dict::new(), section: PhantomData };
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for flag in S::flags() {
            let id = flag.get_id().as_str();
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let texts = matches.get_many::<String>(id).into_iter().flatten().cloned();
            let value = match flag.get_action() {
                ArgAction::Append => Value::from(texts.collect::<Vec<_>>()),
                _ => Value::from(texts.collect::<String>()),
            };
            let key = flag.get_long().expect("every setting is a long flag");
            self.given.insert(key.into(), value);
        }
        Ok(())
    }
}
