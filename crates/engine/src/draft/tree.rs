//! Merges runs of guesses into one tree.

use super::Guess;

/// Rows in depth-first order. The root is the reply's newest token.
#[derive(Debug, Default, PartialEq)]
pub struct Tree {
    pub tokens: Vec<u32>,
    pub parents: Vec<usize>,
}

impl Tree {
    pub fn child(&self, row: usize, token: u32) -> Option<usize> {
        (row + 1..self.tokens.len()).find(|&child| self.parents[child] == row && self.tokens[child] == token)
    }
}

struct Node {
    token: u32,
    /// That sampling comes this way.
    chance: f64,
    children: Vec<usize>,
}

/// All that was guessed for one reply. A node comes after its parent.
pub struct Candidates(Vec<Node>);

impl Candidates {
    pub fn new(root: u32) -> Self {
        Self(vec![Node { token: root, chance: 1.0, children: Vec::new() }])
    }

    pub fn add(&mut self, run: &[Guess]) {
        let mut at = 0;
        for &Guess { token, chance } in run {
            let Node { chance: reached, children, .. } = &self.0[at];
            if let Some(&known) = children.iter().find(|&&child| self.0[child].token == token) {
                at = known;
                continue;
            }
            let unclaimed = reached - children.iter().map(|&child| self.0[child].chance).sum::<f64>();
            let node = self.0.len();
            self.0.push(Node { token, chance: unclaimed.max(0.0) * chance.clamp(0.0, 1.0), children: Vec::new() });
            self.0[at].children.push(node);
            at = node;
        }
    }

    /// Each node but the root, with its chance.
    pub fn guesses(&self) -> impl Iterator<Item = (usize, f64)> {
        self.0.iter().map(|node| node.chance).enumerate().skip(1)
    }

    /// The root and these nodes, whose parents must be among them.
    pub fn tree(&self, nodes: &[usize]) -> Tree {
        let (mut tree, mut stack) = (Tree::default(), vec![(0, 0)]);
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
            candidates.add(&run.iter().map(|&token| Guess { token, chance: 0.5 }).collect::<Vec<_>>());
        }
        assert_eq!(
            candidates.guesses().map(|(_, chance)| chance).collect::<Vec<_>>(),
            [0.5, 0.25, 0.125, 0.25, 0.125, 0.0625]
        );
        let tree = candidates.tree(&[1, 2, 4, 5]);
        assert_eq!(tree, Tree { tokens: vec![9, 1, 2, 5, 4], parents: vec![0, 0, 1, 1, 0] });
        assert_eq!(
            [(0, 4), (1, 5), (1, 4), (0, 9)].map(|(row, token)| tree.child(row, token)),
            [Some(4), Some(3), None, None]
        );
    }
}
