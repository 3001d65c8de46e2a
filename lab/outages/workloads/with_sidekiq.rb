# Sidekiq's job. Run as a program, this file is also the producer, which load.py drives.

require "json"
require "sidekiq"

TARGET = JSON.parse(ENV.fetch("TARGET"), symbolize_names: true)

def redis_options
  login = TARGET.slice(:username, :password).compact
  return login.merge(url: "redis://127.0.0.1:#{TARGET[:port]}") unless TARGET[:sentinels]

  sentinels = TARGET[:sentinels].map { |port| { host: "127.0.0.1", port: port } }
  login.merge(url: "redis://#{TARGET[:service]}", sentinels: sentinels, role: :master)
end

def record(line)
  File.write(ENV.fetch("JOURNAL"), "#{line}\n", mode: "a")
end

# Logs an error, and journals its type unless it is a connection failure or part of a restart.
def note_error(error)
  warn error.inspect
  return if error.is_a?(Redis::BaseConnectionError) || error.message.start_with?("LOADING")

  record("error #{error.message[/\A[A-Z]{3,}(?= )/] || error.class}")
end

class Job
  include Sidekiq::Worker

  def perform(job, _padding)
    record("done #{job}")
  end
end

Redis.silence_deprecations = true if Redis.respond_to?(:silence_deprecations=)
Sidekiq.configure_server do |config|
  config.redis = redis_options
  config.error_handlers << proc { |error| note_error(error) }
end

unless Sidekiq.server?
  $stdout.sync = true
  lanes = %w[busy idle].to_h { |lane| [lane, Sidekiq::RedisConnection.create(redis_options)] }
  $stdin.each_line do |line|
    lane, job, size = line.split
    Sidekiq::Client.via(lanes.fetch(lane)) { Job.perform_async(Integer(job), "x" * Integer(size)) }
    puts "accepted"
  rescue StandardError => error
    note_error(error)
    puts "failed"
  end
end
