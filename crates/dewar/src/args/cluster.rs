//! The options for a user's other machines.

use clap::builder::BoolishValueParser;
use clap::{Args, Subcommand};

use super::values::host_and_port;

#[derive(Args)]
pub struct PeerArgs {
    /// Another machine's `dewar serve --cluster`, for networks that block mDNS; repeat it for several
    #[arg(long, env = "DEWAR_PEERS", value_name = "HOST:PORT", value_delimiter = ',', value_parser = host_and_port)]
    pub peer: Vec<String>,
}

#[derive(Args)]
pub struct ClusterArgs {
    #[command(subcommand)]
    pub action: Option<ClusterAction>,
    #[command(flatten)]
    pub peers: PeerArgs,
    /// Refuse to look beyond this machine
    #[arg(long, env = "DEWAR_PRIVATE", value_parser = BoolishValueParser::new())]
    pub private: bool,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum ClusterAction {
    /// Make a cluster's secret, or show the one that this machine has
    Init {
        /// Make a new one. The other machines must then join again
        #[arg(long)]
        replace: bool,
    },
    /// Take the secret that another machine has made
    Join {
        /// Better left out, and pasted or piped in: other users can read a command line
        secret: Option<String>,
        /// Give up the secret that this machine has
        #[arg(long)]
        replace: bool,
    },
    /// Forget the secret
    Leave,
}
