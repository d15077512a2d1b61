//! Builds the sparse list of a draw, with at most one edit for each token.

use std::collections::HashMap;
use std::sync::Arc;

use baton_core::{LogitEdit, TokenId};

/// Large enough to rule a token out, and small enough that sums of it are not infinity, which would mask.
pub(crate) const MAX_PENALTY: f32 = 1e30;

/// Where each token's edit stands in a list.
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
pub(crate) struct Standing {
    /// Those of the settings and the prompt, which all choices share.
    shared: Arc<EditTable>,
    /// Those of this choice's output.
    own: EditTable,
    /// For each of `own`, its place in a draw's list: that of the shared edit which it replaces, or a later one.
    own_places: Vec<usize>,
    /// The length of that list.
    len: usize,
}

impl Standing {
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

/// The edits of one draw: a copy of the standing ones, and those that hold for this token only.
pub(crate) struct Edits<'a> {
    list: &'a mut Vec<LogitEdit>,
    standing: &'a Standing,
    passing: Places,
}

impl<'a> Edits<'a> {
    pub(crate) fn new(standing: &'a Standing, list: &'a mut Vec<LogitEdit>) -> Self {
        standing.write(list);
        Self { list, standing, passing: Places::new() }
    }

    pub(crate) fn of(&mut self, token: TokenId) -> &mut LogitEdit {
        match self.standing.place(token) {
            Some(place) => &mut self.list[place],
            None => find_or_add(self.list, &mut self.passing, token),
        }
    }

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
