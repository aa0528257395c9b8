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
// Later releases take this much off each reply's room, which in a short context leaves one token. So it is added to the
// context, and to what is held in reserve.
const margin = budget < 16384 ? 4096 : 0;
provider.models[0].contextWindow += margin;
const reserve = (tokens) => Math.min(tokens, budget) + margin;
fit("getCompactionReserveTokens", reserve);
fit("getCompactionKeepRecentTokens", (tokens) => Math.min(tokens, Math.floor(budget / 2)));
fit("getBranchSummarySettings", (own) => ({ ...own, reserveTokens: reserve(own.reserveTokens) }));

// Since 0.77, a variable's name needs a dollar sign.
const apiKey = major > 0 || minor >= 77 ? `$${keyVariable}` : keyVariable;
export default (pi) => pi.registerProvider("dewar", { ...provider, apiKey });
