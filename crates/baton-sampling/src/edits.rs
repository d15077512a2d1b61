//! Builds the sparse list of a draw, with at most one edit for each token.

use std::collections::HashMap;
use std::sync::Arc;

use baton_core::{LogitEdit, TokenId};

/// The largest penalty. It rules a token out in practice, but sums of it stay finite, since infinity would mask the
/// token.
pub(crate) const MAX_PENALTY: f32 = 1e30;

/// The index of each token's edit in a list.
type Places = HashMap<TokenId, usize>;

/// A list with at most one edit for each token.
#[derive(Clone, Default)]
pub(crate) struct EditTable {
    list: Vec<LogitEdit>,
    places: Places,
}

impl EditTable {
    pub(crate) fn of(&mut self, token: TokenId) -> &mut LogitEdit {
        find_or_add(&mut self.list, &mut self.places, token)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.list.capacity() * size_of::<LogitEdit>() + self.places.capacity() * size_of::<(TokenId, usize)>()
    }
}

/// The edits that last from one token to the next.
#[derive(Clone)]
pub(crate) struct PersistentEdits {
    /// The edits that follow from the settings and the prompt, which all choices share.
    shared: Arc<EditTable>,
    /// The edits that follow from this choice's output.
    own: EditTable,
    /// For each edit in `own`, its index in a draw's list. It takes the index of the shared edit for the same token,
    /// or else one after all shared edits.
    own_places: Vec<usize>,
    /// The number of distinct tokens in `shared` and `own`.
    len: usize,
}

impl PersistentEdits {
    pub(crate) fn new(shared: EditTable) -> Self {
        Self {
            len: shared.list.len(),
            shared: Arc::new(shared),
            own: EditTable::default(),
            own_places: Vec::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.shared.bytes()
    }

    pub(crate) fn of(&mut self, token: TokenId) -> &mut LogitEdit {
        let is_new = !self.own.places.contains_key(&token);
        let edit = self.own.of(token);
        if is_new {
            let shared_place = self.shared.places.get(&token).copied();
            *edit = shared_place.map_or(*edit, |place| self.shared.list[place]);
            self.own_places.push(shared_place.unwrap_or(self.len));
            self.len += usize::from(shared_place.is_none());
        }
        edit
    }

    fn place(&self, token: TokenId) -> Option<usize> {
        let own = || self.own.places.get(&token).map(|&index| self.own_places[index]);
        self.shared.places.get(&token).copied().or_else(own)
    }

    fn write(&self, list: &mut Vec<LogitEdit>) {
        list.clone_from(&self.shared.list);
        list.resize(self.len, LogitEdit::neutral(TokenId(0)));
        for (&place, &edit) in self.own_places.iter().zip(&self.own.list) {
            list[place] = edit;
        }
    }
}

/// The edits of one draw: a copy of the persistent edits, and those that apply to this token only.
pub(crate) struct Edits<'a> {
    list: &'a mut Vec<LogitEdit>,
    persistent: &'a PersistentEdits,
    transient: Places,
}

impl<'a> Edits<'a> {
    pub(crate) fn new(persistent: &'a PersistentEdits, list: &'a mut Vec<LogitEdit>) -> Self {
        persistent.write(list);
        Self { list, persistent, transient: Places::new() }
    }

    pub(crate) fn of(&mut self, token: TokenId) -> &mut LogitEdit {
        match self.persistent.place(token) {
            Some(place) => &mut self.list[place],
            None => find_or_add(self.list, &mut self.transient, token),
        }
    }

    /// Subtracts `penalty` from a token's logit in this draw.
    pub(crate) fn penalise(&mut self, token: TokenId, penalty: f32) {
        self.of(token).penalty += penalty.min(MAX_PENALTY);
    }

    /// The logits as the device will have them after these edits.
    pub(crate) fn applied_to(&self, logits: &[f32]) -> Vec<f32> {
        let mut logits = logits.to_vec();
        for edit in self.list.iter() {
            if let Some(logit) = logits.get_mut(edit.token.index()) {
                *logit = edit.apply(*logit);
            }
        }
        logits
    }
}

fn find_or_add<'a>(list: &'a mut Vec<LogitEdit>, places: &mut Places, token: TokenId) -> &'a mut LogitEdit {
    let place = *places.entry(token).or_insert_with(|| {
        list.push(LogitEdit::neutral(token));
        list.len() - 1
    });
    &mut list[place]
}
