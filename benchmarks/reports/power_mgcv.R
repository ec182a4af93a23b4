# Records which replicates of power.py mgcv rejects at the 5% level, as one digit for each seed.
#
#   python -m benchmarks.reports.power data.jsonl
#   Rscript benchmarks/reports/power_mgcv.R data.jsonl benchmarks/reports/power_mgcv.json

library(mgcv)
library(jsonlite)

paths <- commandArgs(trailingOnly = TRUE)
families <- list(normal = gaussian(), bernoulli = binomial())
rejections <- list(normal = list(), bernoulli = list())

for (line in readLines(paths[1])) {
  case <- fromJSON(line)
  model <- gam(y ~ s(x, k = case$size), family = families[[case$family]], data = case[c("x", "y")], method = "REML")
  digit <- as.integer(summary(model)$s.pv < 0.05)
  rejections[[case$family]][[case$alternative]] <- paste0(rejections[[case$family]][[case$alternative]], digit)
}

result <- list(mgcv_version = as.character(packageVersion("mgcv")), rejections = rejections)
write_json(result, paths[2], auto_unbox = TRUE, pretty = TRUE)
