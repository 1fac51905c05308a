//! A teacher as a [`Policy`]. Each episode gets a `Dialogue`, which keeps what the API needs beyond
//! the conversation's text: the teacher's earlier replies in their native form, and pictures.

use std::collections::BTreeMap;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::client::{Teacher, TeacherTurn};
use super::history::History;
use crate::{Agent, Env, EpisodeStart, Policy, Reply, Segment};

impl Teacher<'_> {
    /// The agent for one conversation. In the ledger, `seed` tells this conversation from other
    /// conversations with the same messages.
    pub fn player(&self, seed: u64) -> Box<dyn Agent + '_> {
        Box::new(Dialogue {
            teacher: self,
            seed,
            native_replies: BTreeMap::new(),
            prompt_images: None,
            board_image: None,
        })
    }
}

impl Policy for Teacher<'_> {
    fn concurrency(&self) -> usize {
        self.settings.concurrency
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(self.player(episode.seed))
    }
}

struct Dialogue<'a> {
    teacher: &'a Teacher<'a>,
    seed: u64,
    /// The teacher's replies in this segment, by their index among the messages.
    native_replies: BTreeMap<usize, Value>,
    /// Data URLs of the prompt's pictures. `None` until they are drawn, before the first turn.
    prompt_images: Option<Vec<String>>,
    /// The data URL of a picture of a game's present state.
    board_image: Option<String>,
}

impl Agent for Dialogue<'_> {
    fn observe(&mut self, env: &mut dyn Env, _: &Segment) -> Result<()> {
        if !self.teacher.settings.images {
            return Ok(());
        }
        if self.prompt_images.is_none() {
            self.prompt_images = Some(env.prompt_pictures()?.into_iter().map(data_url).collect());
        }
        self.board_image = env.state_picture()?.map(data_url);
        Ok(())
    }

    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let history = History {
            conversation: &segment.conversation,
            native_replies: &self.native_replies,
            prompt_images: self.prompt_images.as_deref().unwrap_or_default(),
            board_image: self.board_image.as_deref(),
        };
        let TeacherTurn { turn, native, .. } =
            self.teacher.next_turn(history, max_tokens, Some(self.seed))?;

        self.native_replies.insert(segment.conversation.messages.len(), native.reply);
        Ok(Reply::Written { turn, was_cut: native.was_cut })
    }

    fn next_segment(&mut self) {
        self.native_replies.clear();
    }
}

fn data_url(png: Vec<u8>) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png))
}
