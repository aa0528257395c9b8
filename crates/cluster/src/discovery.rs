//! mDNS. It carries a port and a random name, and nothing that it says is believed.

use std::sync::Arc;

use mdns_sd::{IfKind, ServiceDaemon, ServiceEvent, ServiceInfo};

use crate::Cluster;

const SERVICE: &str = "_dewar._tcp.local.";

impl Cluster {
    /// Looks for members, and advertises `port` if there is one, for as long as the runtime lives.
    pub fn discover(self: &Arc<Self>, port: Option<u16>) -> Result<(), mdns_sd::Error> {
        let daemon = ServiceDaemon::new()?;
        daemon.disable_interface(IfKind::IPv6)?;
        if let Some(port) = port {
            let name = format!("dewar-{}", &self.instance[..12]);
            let service = ServiceInfo::new(SERVICE, &name, &format!("{name}.local."), (), port, &[("v", "1")][..])?;
            daemon.register(service.enable_addr_auto())?;
        }
        let (events, cluster) = (daemon.browse(SERVICE)?, self.clone());
        tokio::spawn(async move {
            let _daemon = daemon;
            while let Ok(event) = events.recv_async().await {
                match event {
                    ServiceEvent::ServiceResolved(found) => {
                        for ip in found.get_addresses_v4() {
                            cluster.watch(format!("{ip}:{}", found.port), Some(found.fullname.clone()));
                        }
                    }
                    ServiceEvent::ServiceRemoved(_, name) => cluster.withdraw(&name),
                    _ => {}
                }
            }
        });
        Ok(())
    }
}
