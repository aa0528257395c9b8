//! Merges runs of draft tokens into one draft tree, for tree speculative decoding.

use super::DraftToken;

/// Rows in depth-first order. The root is the reply's newest token.
#[derive(Debug, Default, PartialEq)]
pub struct DraftTree {
    pub tokens: Vec<u32>,
    pub parents: Vec<usize>,
}

impl DraftTree {
    pub fn child(&self, row: usize, token: u32) -> Option<usize> {
        (row + 1..self.tokens.len()).find(|&child| self.parents[child] == row && self.tokens[child] == token)
    }
}

#[derive(Clone)]
struct Node {
    token: u32,
    parent: usize,
    /// The probability that it is accepted, given that its parent is.
    share: f64,
    /// The last drafter that proposed it.
    drafter: usize,
    children: Vec<usize>,
}

/// All draft tokens for one reply, as a tree in which a node comes after its parent.
#[derive(Clone)]
pub struct Candidates(Vec<Node>);

impl Candidates {
    pub fn new(root: u32) -> Self {
        Self(vec![Node { token: root, parent: 0, share: 1.0, drafter: 0, children: Vec::new() }])
    }

    /// A draft token takes its share of the probability that its siblings have left. It gains a further share if a
    /// second drafter proposes it too.
    pub fn add(&mut self, drafter: usize, run: &[DraftToken]) {
        let mut parent = 0;
        for &DraftToken { token, chance } in run {
            let children = &self.0[parent].children;
            let unclaimed = 1.0 - children.iter().map(|&child| self.0[child].share).sum::<f64>();
            let share = unclaimed.max(0.0) * chance.clamp(0.0, 1.0);
            parent = match children.iter().copied().find(|&child| self.0[child].token == token) {
                Some(known) => {
                    if std::mem::replace(&mut self.0[known].drafter, drafter) != drafter {
                        self.0[known].share += share;
                    }
                    known
                }
                None => {
                    let node = self.0.len();
                    self.0.push(Node { token, parent, share, drafter, children: Vec::new() });
                    self.0[parent].children.push(node);
                    node
                }
            };
        }
    }

    /// Each node but the root, with the probability that its whole path is accepted.
    pub fn draft_tokens(&self) -> impl Iterator<Item = (usize, f64)> {
        let mut chances = vec![1.0];
        self.0[1..].iter().for_each(|node| chances.push(chances[node.parent] * node.share.min(1.0)));
        chances.into_iter().enumerate().skip(1)
    }

    /// The root and these nodes, whose parents must be among them.
    pub fn tree(&self, nodes: &[usize]) -> DraftTree {
        let (mut tree, mut stack) = (DraftTree::default(), vec![(0, 0)]);
        while let Some((node, parent)) = stack.pop() {
            let row = tree.tokens.len();
            tree.tokens.push(self.0[node].token);
            tree.parents.push(parent);
            stack.extend(
                self.0[node].children.iter().rev().filter(|child| nodes.contains(child)).map(|&child| (child, row)),
            );
        }
        tree
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_share_their_common_start_and_split_what_is_left_of_its_chance() {
        let mut candidates = Candidates::new(9);
        for run in [&[1, 2, 3][..], &[4], &[1, 5, 6]] {
            candidates.add(0, &run.iter().map(|&token| DraftToken { token, chance: 0.5 }).collect::<Vec<_>>());
        }
        assert_eq!(
            candidates.draft_tokens().map(|(_, chance)| chance).collect::<Vec<_>>(),
            [0.5, 0.25, 0.125, 0.25, 0.125, 0.0625]
        );
        let tree = candidates.tree(&[1, 2, 4, 5]);
        assert_eq!(tree, DraftTree { tokens: vec![9, 1, 2, 5, 4], parents: vec![0, 0, 1, 1, 0] });
        assert_eq!(
            [(0, 4), (1, 5), (1, 4), (0, 9)].map(|(row, token)| tree.child(row, token)),
            [Some(4), Some(3), None, None]
        );
        // Another drafter agrees with the first draft token, and claims half of the quarter that was left.
        candidates.add(1, &[DraftToken { token: 1, chance: 0.5 }]);
        assert_eq!(candidates.draft_tokens().take(2).collect::<Vec<_>>(), [(1, 0.625), (2, 0.3125)]);
    }
}
