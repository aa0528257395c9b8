// Later releases have another package name, and still resolve this one.
import { SettingsManager, VERSION } from "@mariozechner/pi-coding-agent";

const { provider, keyVariable, budget } = JSON.parse(process.env.DEWAR_PI_PROVIDER);
const [major, minor] = VERSION.split(".").map(Number);

// Its budgets assume a context of some 100,000 tokens, and only its users' files can set them.
const fit = (name, limit) => {
  const own = SettingsManager.prototype[name];
  SettingsManager.prototype[name] = function (...given) {
    return limit(own.apply(this, given));
  };
};
fit("getCompactionReserveTokens", (tokens) => Math.min(tokens, budget));
fit("getCompactionKeepRecentTokens", (tokens) => Math.min(tokens, budget));
fit("getBranchSummarySettings", (own) => ({ ...own, reserveTokens: Math.min(own.reserveTokens, budget) }));

// Since 0.77, a variable's name needs a dollar sign.
const apiKey = major > 0 || minor >= 77 ? `$${keyVariable}` : keyVariable;
export default (pi) => pi.registerProvider("dewar", { ...provider, apiKey });
